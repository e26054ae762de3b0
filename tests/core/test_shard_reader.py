"""A shard is read with its plan alone, and without torch, while its capture is unfinished."""

import shutil

import numpy as np
import pytest

from speccache.format import paths
from speccache.format.codec import CODECS
from speccache.plugin import DamagedFileError
from speccache.reading.folder import read_plan
from speccache.reading.selection import select
from speccache.reading.shard import open_shard
from speccache.storage import open_store
from tests.support import caches
from tests.support.commands import run_python

FIELDS = [*caches.hidden(width=64), *caches.topk()]
PROMPTS = caches.make_prompts([300, 20, 290, 40, 310])

READ_PUBLISHED_SHARDS = """
import sys
import numpy as np
from speccache.reading import folder
from speccache.reading.selection import select
from speccache.reading.shard import open_shard
from speccache.storage import open_store

for path in sys.argv[1:]:
    store, found = open_store(path), {}
    plan = folder.read_plan(store)
    outputs = select(plan.fields, None, None, None)
    for number in folder.published_shards(store):
        with open_shard(store, plan, number) as shard:
            for sample in shard:
                found |= {f"{sample.record.id} {k}": v for k, v in sample.read(outputs).items()}
    np.savez(path + ".npz", **found)
print("torch" in sys.modules)
"""


def write_unfinished(folder, codec="raw", **options):
    caches.write_until(
        folder, PROMPTS, "s4", fields=FIELDS, codec=codec, shard_tokens=350, **options
    )
    assert not (folder / paths.MANIFEST).exists() and not (folder / paths.INDEX).exists()
    return folder


def test_published_shards_give_the_written_values_without_torch(tmp_path):
    folders = [str(write_unfinished(tmp_path / codec, codec)) for codec in CODECS]
    assert run_python("-c", READ_PUBLISHED_SHARDS, *folders)[0].strip() == "False"
    for codec in CODECS:
        found = np.load(tmp_path / f"{codec}.npz")
        assert len(found) == 4 * 6
        for prompt in PROMPTS[:4]:
            given = {k: v.float().numpy() for k, v in caches.make_values(FIELDS, prompt).items()}
            given["topk_ids"][given["topk_logprobs"] == -np.inf] = 0
            given |= {"input_ids": prompt.input_ids, "loss_mask": prompt.loss_mask}
            for name, expected in given.items():
                values, tolerance = found[f"{prompt.id} {name}"], 0
                if name.endswith("hidden"):
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                    tolerance = 0.03 if codec in ("int8", "compact") else 0
                np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("codec", ["raw", "lossless"])
def test_a_corrupt_block_fails_only_its_own_sample(tmp_path, codec):
    store = open_store(write_unfinished(tmp_path, codec))
    plan = read_plan(store)
    outputs = select(plan.fields, None, None, None)
    with open_shard(store, plan, 0) as shard:
        first, second = shard
        caches.flip_bit(tmp_path / paths.shard(0), first.record.blocks[0][2][0])
        with pytest.raises(DamagedFileError, match=r"aux_hidden\.0 fails its checksum"):
            first.read(outputs)
        assert np.array_equal(second.read(outputs)["input_ids"], PROMPTS[1].input_ids)


def test_only_the_planned_shard_is_opened(tmp_path):
    store = open_store(ours := write_unfinished(tmp_path / "ours"))
    other = write_unfinished(tmp_path / "other", identity={"weights": "other"})
    shutil.copy(ours / paths.shard(0), ours / paths.shard(1))
    shutil.copy(other / paths.shard(0), ours / paths.shard(0))
    for number, cause in enumerate(["another capture", "is shard 0 under another", "is missing"]):
        with (
            pytest.raises(DamagedFileError, match=cause),
            open_shard(store, read_plan(store), number),
        ):
            pass
