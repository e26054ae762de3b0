"""Another writer's cache is valid if it follows the text, and each rule that it breaks is named."""

import numpy as np
import pyarrow as pa
import pydantic
import pytest
import torch

import speccache
from speccache import Field, Prompt, UsageError
from tests.core import other_writer
from tests.support import caches
from tests.support.caches import make_prompts, write_cache


def with_column(batch, name, array):
    place = batch.schema.get_field_index(name)
    return batch.set_column(place, batch.schema.field(place), array)


def hide_a_state(batch):
    states = batch["last_hidden"]
    bitmap = pa.py_buffer(bytes(states.values.nbytes))
    hidden = pa.Array.from_buffers(pa.float16(), 4 * len(batch), [bitmap, states.buffers()[-1]])
    array = pa.FixedSizeListArray.from_arrays(hidden, type=states.type)
    return with_column(batch, "last_hidden", array)


def drop_ids_of_zero(batch):
    """They would read as they were given, so that even the sample's hash is right."""
    rows = [row[:-1] if row[-1:] == [0] else row for row in batch["topk_ids"].to_pylist()]
    return with_column(batch, "topk_ids", pa.array(rows, batch["topk_ids"].type))


def test_a_writer_that_follows_the_text_is_read(tmp_path):
    result = speccache.validate(other_writer.write(tmp_path))
    assert (result.problems, result.samples) == ([], 3)


@pytest.mark.parametrize(
    ("piece", "change", "words"),
    [
        ("manifest", lambda m: m.pop("format_version"), "lacks the member format_version"),
        ("manifest", lambda m: m["fields"][0].pop("layers"), "lacks the member layers"),
        ("manifest", lambda m: m["totals"].update(rejected="0"), "valid integer"),
        ("manifest", lambda m: m["plans"][0].update(identity={"a": np.nan}), "JSON compliant"),
        ("manifest", lambda m: m["fields"][0]["attributes"].update(kind="Raw"), "kind of topk"),
        ("manifest", lambda m: m["fields"][1]["attributes"].update(a=[2**53]), "2**53"),
        ("files", lambda files: files.pop("plan.json"), "does not list plan.json"),
        ("files", lambda files: files.update({"target/config.json": b"[]"}), "not a JSON object"),
        ("plan", lambda plan: plan["fields"].reverse(), "does not agree with the manifest"),
        ("plan", lambda plan: plan.update(has_head=True), "does not agree with the manifest"),
        ("plan", lambda plan: plan["codec"].update(name="int8"), "shards and inputs of its plans"),
        ("plan", lambda plan: plan["shards"][0].update(rejects=1), "shards and inputs of its"),
        ("header", lambda header: header.update(number=1), "another number"),
        ("record", lambda record: record.update(batch=record["batch"] + 1), "record batches"),
        ("record", lambda record: record.update(attributes={"a": np.inf}), "JSON compliant"),
        ("record", lambda record: record.__delitem__("attributes"), "lacks the member attributes"),
        ("batch", hide_a_state, "record batches"),
        ("batch", drop_ids_of_zero, "other slots"),
    ],
)
def test_a_broken_rule_is_named(tmp_path, piece, change, words):
    other_writer.write(tmp_path, lambda name, value: change(value) if name == piece else None)
    assert words in " ".join(problem.cause for problem in speccache.validate(tmp_path).problems)


def test_a_misspelt_keyword_is_no_silent_default():
    with pytest.raises(pydantic.ValidationError, match="layer"):
        Field(name="reward", dtype="float32", layer=[1])


@pytest.mark.parametrize("value", [np.nan, np.float32(1), "\ud800"])
def test_attributes_that_json_cannot_hold_are_refused_by_write(tmp_path, value):
    with (
        pytest.raises(UsageError, match="'s0': its attributes are not plain JSON"),
        speccache.Writer(tmp_path, make_prompts([2]), speccache.Recipe([], {})) as writer,
    ):
        writer.write(next(writer.batches())[0], {}, {"score": value})


def test_a_config_that_no_reader_would_take_is_refused_before_the_plan(tmp_path):
    recipe = speccache.Recipe([], {}, target_config="config.json")
    with pytest.raises(UsageError, match="target_config is not valid JSON"):
        speccache.Writer(tmp_path, make_prompts([2]), recipe).preview()


def test_more_shards_than_a_manifest_can_list_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("speccache.writing.planning.MAX_DOCUMENT_BYTES", 4000)
    write_cache(tmp_path / "raw", make_prompts([2] * 10), shard_tokens=2)
    with pytest.raises(speccache.PreflightError, match="10 shards; a manifest can list 6"):
        write_cache(tmp_path / "lossy", make_prompts([2] * 10), shard_tokens=2, codec="int8")


@pytest.mark.slow
def test_a_shard_of_nearly_empty_top_k_rows_is_as_large_as_readers_demand(tmp_path):
    tokens, slots = 2100, 32_768

    def values(fields, prompt):
        logprobs = torch.full((1, slots), -torch.inf).half().index_fill(1, torch.tensor([0]), 0)
        ids = torch.ones(1, slots, dtype=torch.int16)
        return {"topk_ids": ids.expand(tokens, -1), "topk_logprobs": logprobs.expand(tokens, -1)}

    prompt = Prompt("wide", np.ones(tokens, np.int64), np.ones(tokens, np.bool_))
    write_cache(tmp_path, [prompt], caches.topk(slots), values=values)
    assert speccache.Dataset(tmp_path).read(0, 7, 9)["topk_ids"][:, :2].tolist() == [[1, 0]] * 2
