"""validate, inspect and diff as people run them."""

import io
import json
import shlex
import subprocess
import sys

import pytest
import torch
from rich.console import Console

import speccache
from speccache.cli import progress
from speccache.storage.local import LocalStore
from tests.support.caches import flip_bit, hidden, make_head, make_prompts, make_values, write_cache
from tests.support.commands import finish, python, run, run_json, run_python

PROMPTS = make_prompts([4, 6, 5])


@pytest.fixture
def cache(tmp_path):
    write_cache(tmp_path / "a", PROMPTS, head=make_head())
    return tmp_path / "a"


def test_inspect_counts_from_the_manifest_and_the_index(cache, monkeypatch):
    opened, open_file = set(), LocalStore.open
    monkeypatch.setattr(
        LocalStore, "open", lambda store, path, *_: opened.add(path) or open_file(store, path)
    )
    report = run_json("inspect", cache)
    assert opened == {"manifest.json", "index.arrow"}
    assert {
        name: report[name]
        for name in ("samples", "tokens", "supervised_tokens", "rejected", "complete", "layers")
    } == {
        "samples": 3,
        "tokens": 15,
        "supervised_tokens": sum(prompt.loss_mask.sum() for prompt in PROMPTS),
        "rejected": 0,
        "complete": True,
        "layers": [0, 2],
    }
    text = run("inspect", cache).stdout
    assert report["digest"] in text and "bfloat16 [T, 2, 8], layers 0,2, 32 B a token" in text


def test_a_sample_without_a_tokenizer_shows_its_ids(tmp_path):
    write_cache(tmp_path, [speccache.Prompt("[red]\x1b[2J", [7, 8, 9], [0, 1, 1])])
    text = run("inspect", tmp_path, "--sample", 0).stdout
    assert "7 ⟦8 9 ⟧" in text and "[red]\\x1b[2J" in text
    assert "from 0 to 0" in run("inspect", tmp_path, "--sample", 1, code=2).stderr


@pytest.mark.parametrize("command", ["validate", "inspect"])
def test_a_wrong_path_exits_2_with_one_json_object(tmp_path, command):
    assert "does not exist" in run_json(command, tmp_path / "absent", code=2)["error"]


@pytest.mark.parametrize("command", ["validate", "inspect"])
@pytest.mark.parametrize("flag", ["--source-layers", "--pad-id"])
def test_a_flag_for_other_tools_caches_is_not_ignored(cache, command, flag):
    assert f"Leave out {flag}" in run_json(command, cache, flag, 1, code=2)["error"]


def test_a_result_does_not_pass_for_true_by_being_there(cache):
    assert speccache.validate(cache)
    with pytest.raises(TypeError, match=r"\.same"):
        bool(speccache.diff(cache, cache))
    (cache / "rejects.jsonl").write_text("changed")
    assert not speccache.validate(cache)


@pytest.mark.parametrize("command", ["capture", "validate", "convert", "merge", "repair", "train"])
def test_a_flag_that_cannot_be_parsed_exits_2_with_one_json_object(command):
    report = run_json(command, "--bogus", code=2)
    assert "--bogus" in report["error"] and f"`speccache {command} --help`" in report["error"]
    assert report["exit_code"] == 2


def test_a_second_value_of_a_flag_is_refused_with_the_ways_to_give_it():
    error = run_json("capture", "--data", "a.jsonl", "b.jsonl", code=2)["error"]
    assert error.startswith("'b.jsonl' belongs to no flag") and "glob in quotes" in error


def test_an_unfinished_cache_is_called_incomplete(cache):
    (cache / "manifest.json").unlink()
    assert f"{cache} is incomplete. Run the same" in run("validate", cache, code=1).stdout
    flip_bit(cache / "shards/000000.arrow", 900)
    assert f"{cache} is invalid: " in run("validate", cache, code=1).stdout


def test_every_report_names_its_cache_and_lists_its_warnings(cache, tmp_path):
    copy = tmp_path / "copy"
    for arguments in (("convert", cache), ("validate",), ("inspect",), ("repair",)):
        report = run_json(*arguments, copy)
        assert report["path"] == str(copy) and isinstance(report["warnings"], list)
        assert report.get("dry_run") is (False if arguments[0] in ("convert", "repair") else None)


def test_diff_ignores_sharding(cache, tmp_path):
    write_cache(tmp_path / "b", PROMPTS, head=make_head(), shard_tokens=1)
    report = run_json("diff", cache, tmp_path / "b")
    assert report["same"] and report["notes"] == ["shards: 1 against 3"]


def test_diff_says_where_and_by_how_much(cache, tmp_path):
    def halved(fields, prompt):
        values = make_values(fields, prompt)
        if prompt.id != "s0":
            values["aux_hidden"][3, 1] /= 2
        return values

    write_cache(tmp_path / "b", PROMPTS, values=halved, head=make_head())
    rows = torch.stack(
        [make_values(hidden(), prompt)["aux_hidden"][3, 1] for prompt in PROMPTS[1:]]
    )
    assert run_json("diff", cache, tmp_path / "b", code=1)["columns"] == [
        {
            "column": "aux_hidden.2",
            "first_sample": 1,
            "first_token": 3,
            "samples": 2,
            "rows": 2,
            "max_abs_error": float(rows.abs().max()) / 2,
            "max_relative_error": 0.5,
            "mean_relative_error": 0.5,
        }
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompts": PROMPTS[:2]}, "samples: 3 against 2"),
        ({"prompts": PROMPTS[::-1]}, "the same samples, in another order"),
        (
            {"prompts": [*PROMPTS[:2], speccache.Prompt("x", PROMPTS[2].input_ids[:3], [1, 1, 1])]},
            "first sample 2 ('s2' against 'x') at token 3",
        ),
        ({"fields": hidden()[:1]}, "has last_hidden"),
        ({"fields": hidden(layers=(0, 3))}, "aux_hidden.layers: [0, 2] against [0, 3]"),
        ({"fields": hidden("float32")}, "last_hidden: 15 rows of 3 samples differ"),
        ({"head": make_head(seed=1)}, "head weights differ"),
        ({"head": None}, "has the target's head"),
    ],
)
def test_diff_names_each_kind_of_difference(cache, tmp_path, change, words):
    write_cache(tmp_path / "b", **{"prompts": PROMPTS, "head": make_head()} | change)
    assert words in run("diff", cache, tmp_path / "b", code=1).stdout


def test_diff_does_not_call_a_damaged_copy_the_same(cache, tmp_path):
    write_cache(tmp_path / "b", PROMPTS, head=make_head())
    flip_bit(tmp_path / "b/shards/000000.arrow", 900)
    assert "is invalid" in run("diff", cache, tmp_path / "b", code=1).stdout
    assert run_json("diff", cache, tmp_path / "b", "--quick")["same"]


def test_the_three_commands_import_neither_torch_nor_transformers(cache, tmp_path):
    write_cache(tmp_path / "b", PROMPTS, hidden("float32"))
    script = """
import sys
from speccache.cli import make_app
a, b = sys.argv[1:]
commands = [["validate", a], ["inspect", a], ["inspect", a, "--sample", "0"], ["diff", a, b]]
codes = [make_app(command[0])(command, standalone_mode=False) or 0 for command in commands]
print(codes, {"torch", "transformers", "pandas"} & set(sys.modules))
"""
    assert run_python("-c", script, cache, tmp_path / "b")[0].endswith("[0, 0, 0, 1] set()\n")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log(monkeypatch, terminal):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    output = io.StringIO()
    display = progress.ProgressDisplay(
        Console(
            file=output, force_terminal=terminal, force_interactive=terminal, width=100, _environ={}
        )
    )
    for now[0] in range(41):
        # Resumed at 1,000 tokens, which do not count towards the speed.
        display.update("capture", 1000 + 100 * now[0], 5000, "tokens")
    display.close()
    if terminal:
        assert "━" in output.getvalue() and "100 tokens/s" in output.getvalue()
    else:
        assert output.getvalue().splitlines() == [
            "capture: 24%, 1,200 of 5,000 tokens, 100 tokens/s, 0:00:38 left",
            "capture: 54%, 2,700 of 5,000 tokens, 100 tokens/s, 0:00:23 left",
            "capture: 84%, 4,200 of 5,000 tokens, 100 tokens/s, 0:00:08 left",
            "capture: 100%, 5,000 of 5,000 tokens, 100 tokens/s, 0:00:00 left",
        ]


@pytest.mark.parametrize("ending", ["terminal.result({'a': 1}, [])", "raise UsageError('no')"])
def test_a_native_librarys_print_stays_out_of_the_json(ending):
    code = (
        "import contextlib, os, typer\n"
        "from speccache import UsageError\n"
        "from speccache.plugin import Terminal\n"
        "terminal = Terminal(as_json=True)\n"
        "with contextlib.suppress(typer.Exit), terminal.running():\n"
        "    os.write(1, b'[Gloo] connected')\n"
        f"    {ending}"
    )
    stdout, stderr = run_python("-c", code)
    assert json.loads(stdout) in ({"a": 1, "warnings": []}, {"error": "no", "exit_code": 2})
    assert "[Gloo] connected" in stderr


def test_a_closed_pipe_is_not_an_invalid_cache(cache):
    with python("-m", "speccache", "inspect", cache) as process:
        process.stdout.close()
        process.stdout = None
        assert "Traceback" not in finish(process, code=141)[1]


@pytest.mark.parametrize(
    ("command", "code"),
    [("validate a --json >/dev/full", 2), ("convert a b 2>/dev/full", 0)],
)
def test_a_full_log_stops_no_work_and_is_not_an_invalid_cache(cache, command, code):
    line = f"{shlex.quote(sys.executable)} -m speccache {command}"
    result = subprocess.run(line, shell=True, cwd=cache.parent, capture_output=True, text=True)
    assert result.returncode == code and "Traceback" not in result.stderr
    assert (cache.parent / "b/manifest.json").exists() == (code == 0)
