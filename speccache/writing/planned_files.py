"""Publishes what a follower needs before there is a manifest: the planned index, for one."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from speccache.format import paths
from speccache.format.documents import seal
from speccache.format.following import PLANNED_SCHEMA, PlannedFiles
from speccache.grouping import within_budget
from speccache.storage import Store
from speccache.writing.planning import Preparation
from speccache.writing.prompts import Prompt

_BATCH_ROWS = 1 << 14


def publish_planned_files(
    store: Store, preparation: Preparation, attachments: Mapping[str, bytes]
) -> None:
    plan = preparation.plan
    # A salvage of a capture that is never finished takes these too.
    for path, data in attachments.items():
        store.publish(paths.prepared_attachment(plan.id, path), data)
    if not store.exists(index_path := paths.prepared_attachment(plan.id, paths.INDEX)):
        _publish_index(store, index_path, preparation)
    # Those that are there count: an earlier run's libraries may have framed them otherwise.
    entries = []
    for path in [*attachments, paths.INDEX]:
        with store.open(paths.prepared_attachment(plan.id, path)) as file:
            entries.append(file.entry().model_copy(update={"path": path}))
    document = PlannedFiles(files=tuple(entries), raw_bytes=tuple(preparation.raw_bytes))
    store.publish(paths.planned_files(plan.id), seal(document))


def _publish_index(store: Store, path: str, preparation: Preparation) -> None:
    entries = map(preparation.spool.entry, np.concatenate(preparation.groups).tolist())
    rows = (_row(entry) for entry in entries if isinstance(entry, Prompt))
    with store.stage(path) as staged:
        with pa.ipc.new_file(staged.stream, PLANNED_SCHEMA) as writer:
            for batch in within_budget(rows, lambda row: 1, _BATCH_ROWS):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, PLANNED_SCHEMA))
        staged.publish()


def _row(prompt: Prompt) -> dict[str, object]:
    return {
        "id": prompt.id,
        "source": prompt.source,
        "length": prompt.planned_length,
        "supervised": int(prompt.loss_mask.sum()) + prompt.max_new_tokens,
    }
