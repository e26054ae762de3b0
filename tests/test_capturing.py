"""What a capture tells its user, and `speccache.capture` beside the command."""

import json

import pytest

import speccache
from speccache.writing import job, timing
from tests.support.commands import run, run_json
from tests.support.models import conversations, save_model, save_rows


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = save_model(folder / "model")
    data = save_rows(folder / "rows.jsonl", conversations(4))
    (folder / "run.yaml").write_text(
        f"model: {model}\ndata: {data}\nlimit: 3\nshard-tokens: 1\ntemplate-options:\n  a: 1\n"
    )
    return folder / "run.yaml"


def test_a_real_run_reports_the_warnings_of_its_dry_run(config, tmp_path):
    command = ("capture", "--config", config, "--out", tmp_path)
    dry, real = run_json(*command, "--dry-run"), run_json(*command)
    warning = "The chat template does not read the option 'a'. Check its spelling."
    assert dry["warnings"] == real["warnings"] == [warning]
    assert (dry["dry_run"], real["dry_run"]) == (True, False)
    assert dry["path"] == real["path"] == str(tmp_path)


def test_a_dry_run_on_a_half_done_cache_shows_the_samples_that_are_left(config, tmp_path):
    class Stopping(speccache.Reporter):
        def progress(self, stage, done, total, unit):
            if stage == "capture" and done:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        speccache.capture(config=config, out=tmp_path, reporter=Stopping())
    report = run_json("capture", "--config", config, "--out", tmp_path, "--dry-run")
    done = report["shards_done"]
    assert done < 3
    assert [sample["id"] for sample in report["examples"]] == ["row0", "row1", "row2"][done:]


def test_the_summary_says_where_the_time_went_and_what_to_change(config, tmp_path, monkeypatch):
    # Only a read of a shard's prompts takes any time.
    now, read = [0.0], job.read_prepared
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(
        job, "read_prepared", lambda *a: (now.__setitem__(0, now[0] + 2), read(*a))[1]
    )
    command = ("capture", "--config", config, "--out")
    report = run_json(*command, tmp_path / "a")["time"]
    assert (report["seconds"]["storage"], report["forward_share"]) == (6, 0)
    assert report["waited_for"] == "storage" and "--codec" in report["advice"]
    (record,) = (tmp_path / "a").glob("runs/*.json")
    assert json.loads(record.read_text())["time"] == report["seconds"]
    assert run_json(*command, tmp_path / "a")["time"] is None
    shown = run(*command, tmp_path / "b")
    assert "(forward 0%, storage 100%)" in shown.stderr
    assert "forward 0%, storage 100%" in shown.stdout and report["advice"] in shown.stdout


def test_keywords_win_over_the_config_file(config, tmp_path):
    speccache.capture(
        config=config, out=tmp_path, limit=2, template_options={"b": 2}, dry_run=False
    )
    report = speccache.inspect(tmp_path)
    assert (report["samples"], report["identity"]["template_options"]) == (2, {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"max_len": 4}, "Did you mean 'max_length'"),
        ({"model": ""}, "--model is empty"),
        ({"template_date": "today"}, "like 2031-12-24"),
        ({"dry_run": True}, r"preview\(\)"),
    ],
)
def test_a_mistake_in_a_keyword_is_named_and_nothing_is_written(config, tmp_path, mistake, words):
    with pytest.raises(speccache.UsageError, match=words):
        speccache.capture(config=config, out=tmp_path / "cache", **mistake)
    assert not (tmp_path / "cache").exists()
