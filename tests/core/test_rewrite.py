"""Writing chosen shards of an existing plan again."""

import pytest

from speccache import IdentityError, UsageError
from speccache.reading.folder import read_plan
from speccache.storage import open_store
from speccache.writing.job import Rewrite
from tests.support.caches import files_of, make_head, make_prompts, write_cache

# Two samples a shard.
PROMPTS = make_prompts([12] * 10)


def write(folder, prompts=PROMPTS, shard_tokens=24, **options):
    return write_cache(folder, prompts, head=make_head(), shard_tokens=shard_tokens, **options)


@pytest.fixture
def plan(tmp_path):
    write(tmp_path / "cache")
    return read_plan(open_store(tmp_path / "cache"))


def published(folder):
    return {path: data for path, data in files_of(folder).items() if "prepared/" not in path}


def test_only_the_named_shards_are_written_in_the_given_order(plan, tmp_path):
    asked = write(tmp_path / "again", rewrite=Rewrite(plan, [3, 0, 3, 4]))
    assert asked == ["s6", "s7", "s0", "s1", "s8", "s9"]
    original = files_of(tmp_path / "cache")
    names = ["plan.json", *(f"shards/00000{number}.arrow" for number in (0, 3, 4))]
    assert published(tmp_path / "again") == {name: original[name] for name in names}


def test_deleted_shards_are_written_again_in_place_and_others_are_kept(plan, tmp_path):
    cache = tmp_path / "cache"
    original = files_of(cache)
    for name in ("manifest.json", "shards/000001.arrow", "shards/000002.arrow", "target/head.json"):
        (cache / name).unlink()
    assert write(cache, rewrite=Rewrite(plan, [2, 0])) == ["s4", "s5"]
    assert not (cache / "target/head.json").exists()
    assert write(cache, rewrite=Rewrite(plan, [1], head=True)) == ["s2", "s3"]
    del original["manifest.json"]
    assert published(cache) == original


@pytest.mark.parametrize("has_plan", [False, True])
@pytest.mark.parametrize(
    ("change", "difference"),
    [({"prompts": make_prompts([12] * 10, seed=1)}, "tokens:"), ({"shard_tokens": 36}, "plan:")],
)
def test_another_plan_is_refused(plan, tmp_path, has_plan, change, difference):
    if has_plan:
        write(tmp_path / "again", **change)
    with pytest.raises(IdentityError) as refusal:
        write(tmp_path / "again", rewrite=Rewrite(plan, [0]), **change)
    (line,) = refusal.value.differences
    assert difference in line
    assert (tmp_path / "again/plan.json").exists() == has_plan


@pytest.mark.parametrize("number", [-1, 5])
def test_a_shard_outside_the_plan_is_refused(plan, tmp_path, number):
    with pytest.raises(UsageError, match=f"has 5 shards, and no shard {number}"):
        write(tmp_path / "again", rewrite=Rewrite(plan, [0, number]))
