"""The keys of each command's `--json` object are promised: they may come, and never go."""

import pytest

from tests.support.commands import run_json
from tests.support.models import conversations, save_model, save_rows

SIZE = "path complete samples tokens supervised_tokens rejected bytes warnings"
PLANNED = f"{SIZE} fields format_version identity layers shards target tokenizer"
CACHE = (
    f"{PLANNED} codecs digest head head_bytes lossy_codecs missing_files origin row_errors "
    "shard_bytes"
)
# Those of `benchmark` need a server: tests/sglang/test_benchmark.py reads them.
KEYS = {
    "capture --dry-run": (
        f"{PLANNED} bytes_are_upper_bound bytes_by_codec bytes_to_write dry_run examples "
        "first_rejects free_bytes go input_counts refusal reject_reasons server_command settings "
        "shards_done window"
    ),
    "capture": f"{CACHE} dry_run settings unchecked_resumed_shards time",
    "validate": (
        "bytes complete digest fit has_window judgements path problems remedy samples valid "
        "warnings"
    ),
    "inspect": f"{CACHE} repeats",
    "inspect --sample": f"{CACHE} repeats sample",
    "convert": f"{CACHE} dry_run from to",
    "convert --to": f"{SIZE} dry_run from to",
    "copy": f"{CACHE} address copied_bytes copied_files kept_files",
    "diff": "columns differences digests notes predictions same warnings",
    "merge": f"{CACHE} duplicates transfers",
    "repair": "damage digest dry_run mended original_digest path set_aside settings sound warnings",
    "repair --salvage": f"{CACHE} dry_run lost lost_files",
    "train": (
        "algorithm best data_wait_share log parameters path seconds step steps_run validation "
        "warnings"
    ),
    "evaluate": (
        "accept_length acceptance_by_position answers mismatches near_ties prompts verify_steps "
        "warnings"
    ),
    "evaluate --cache": (
        "accept_length acceptance_by_position answers exact mismatches near_ties policy prompts "
        "verify_steps warnings"
    ),
    "export": "algorithm command digest draft_tokens path revision step target to warnings",
    "an error": "error exit_code",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("keys")
    data = save_rows(root / "rows.jsonl", conversations(6))
    unseen = save_rows(root / "unseen.jsonl", conversations(2, seed=1))
    capture = ("capture", "--model", save_model(root / "model"), "--data", data, "--out")
    cache, copy, draft = root / "cache", root / "copy", root / "draft"
    commands = {
        "capture --dry-run": (*capture, cache, "--dry-run"),
        "capture": (*capture, cache),
        "validate": ("validate", cache),
        "inspect": ("inspect", cache),
        "inspect --sample": ("inspect", cache, "--sample", 0),
        "convert": ("convert", cache, copy),
        "convert --to": ("convert", cache, root / "export", "--to", "deepspec"),
        "copy": ("copy", cache, root / "copied"),
        "diff": ("diff", cache, copy),
        "merge": ("merge", cache, copy, "--out", root / "merged", "--allow", "duplicates"),
        "repair": ("repair", cache),
        "repair --salvage": ("repair", cache, "--salvage", root / "salvaged"),
        "train": (
            "train",
            "--cache",
            cache,
            "--algorithm=eagle3",
            "--max-steps=1",
            "--out",
            draft,
            "--validation-share=0.5",
        ),
        "evaluate": ("evaluate", "--draft", draft, "--data", unseen, "--max-new-tokens", 4),
        "evaluate --cache": ("evaluate", "--draft", draft, "--cache", cache),
        "export": ("export", draft, root / "served", "--to", "vllm"),
    }
    found = {name: run_json(*words) for name, words in commands.items()}
    return found | {"an error": run_json("inspect", root / "absent", code=2)}


@pytest.mark.parametrize("command", KEYS)
def test_a_command_keeps_its_keys(reports, command):
    assert set(reports[command]) == set(KEYS[command].split())


def test_a_resume_counts_the_shards_that_it_did_not_check(tmp_path):
    data, cache = save_rows(tmp_path / "rows.jsonl", conversations(6)), tmp_path / "cache"
    command = ("capture", "--model", save_model(tmp_path / "model"), "--data", data)
    command += ("--out", cache, "--shard-tokens", 1)
    assert run_json(*command)["unchecked_resumed_shards"] == 0
    for name in ("manifest.json", "shards/000002.arrow"):
        (cache / name).unlink()
    assert run_json(*command)["unchecked_resumed_shards"] == 5
