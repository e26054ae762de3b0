"""Exports DistillKit's cache, without lossy compression."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from numpy.typing import NDArray

from speccache.plugin import Export, ExportSource, Part
from speccache_peers.formats import writing
from speccache_peers.formats.distillkit import CONFIG, PACKED, shard_name
from speccache_peers.formats.distillkit_codec import CompressionConfig, pack_bits

_BYTES = pa.list_(pa.list_(pa.uint8()))
_SCHEMA = pa.schema({"input_ids": pa.list_(pa.uint64()), PACKED[1]: _BYTES, PACKED[0]: _BYTES})
_ROW_GROUP_BYTES = 4 << 20


class DistillKitExport(Export):
    keeps = ()

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        source.take("topk_ids", "topk_logprobs")
        topk = source.field("topk_logprobs")
        if topk.attributes.get("kind") != "raw" or topk.attributes.get("rows") == "supervised":
            raise source.refuse(
                "needs a raw top-k for every token, prompts too, and this cache has "
                f"{topk.attributes}. Capture with --topk-kind raw --topk-rows all."
            )
        size = writing.vocabulary_size(source)
        self._config = CompressionConfig(
            d=max(2, size), k=topk.width, exact_k=topk.width, delta_encoding=False
        )
        self._sizes = source.lengths * (8 + self._config.id_bytes + sum(self._config.value_parts))
        self.warnings.append(
            "DistillKit has no top-k row for a sample's last token, so any is left out."
        )

    def planned_bytes(self) -> int:
        return int(self._sizes.sum())

    def parts(self) -> Iterator[Part]:
        shards = writing.cut_shards(self._sizes, writing.SHARD_BYTES)
        yield from writing.shard_parts(self.source, shards, shard_name, self._write_file)
        text = yaml.safe_dump(self._config.model_dump(mode="json"))
        yield Part(CONFIG, lambda stream: stream.write(text.encode()))

    def _write_file(self, samples: range, stream: BinaryIO) -> None:
        with pq.ParquetWriter(
            stream, _SCHEMA, compression="snappy", write_page_checksum=True
        ) as writer:
            for group in writing.cut_shards(
                self._sizes[samples.start : samples.stop], _ROW_GROUP_BYTES
            ):
                writer.write_table(pa.Table.from_batches([self._encode(samples[n]) for n in group]))

    def _encode(self, number: int) -> Any:
        sample = self.source.read(number)
        columns: list[NDArray[Any]] = [
            sample["input_ids"].numpy().astype(np.uint64),
            sample["topk_logprobs"].numpy().view(np.uint8)[:-1],
            pack_bits(sample["topk_ids"].numpy()[:-1], self._config.id_bits),
        ]
        return pa.RecordBatch.from_arrays(list(map(_one_cell, columns)), schema=_SCHEMA)


def _one_cell(values: NDArray[Any]) -> Any:
    items = pa.array(values.reshape(-1))
    if values.ndim == 2:
        items = pa.ListArray.from_arrays(
            np.arange(len(values) + 1, dtype=np.int32) * values.shape[1], items
        )
    return pa.ListArray.from_arrays(np.array([0, len(items)], np.int32), items)
