"""Tokenising in several processes."""

import multiprocessing
import os
import subprocess
import sys

import psutil
import pytest

from speccache import Reporter, SpeccacheError, UsageError
from speccache_prompts import source as source_module
from speccache_prompts.pool import map_in_workers
from tests.prompts.helpers import PLAIN, THINKING, chat, jsonl, numbered_rows, prepare, source_for


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(source_module, "BATCH_ROWS", 3)
    monkeypatch.setattr(source_module, "BATCHES_WORTH_A_POOL", 1)


def workers():
    children = psutil.Process().children()
    return [child for child in children if "speccache_prompts.pool" in " ".join(child.cmdline())]


def test_any_number_of_workers_gives_the_same(model_with, small_batches):
    model = model_with("{{ strftime_now('%Y') }}" + THINKING)
    rows = [*numbered_rows(30), chat("Q"), chat("Q", "A", "Q", "A"), *numbered_rows(30)]
    one, three = (prepare(model, rows, workers=n, template_date="2001-01-01") for n in (1, 3))
    assert len(one.prompts) == 62 and one.texts[-1].startswith("2001")
    assert (three.values, three.rejects) == (one.values, one.rejects)
    assert (three.counts, three.warnings) == (one.counts, one.warnings)
    assert not workers()


def test_small_data_starts_no_process(model, monkeypatch):
    monkeypatch.delattr(source_module, "map_in_workers")
    assert len(prepare(model, numbered_rows(300), workers=4).prompts) == 300


def test_reading_reports_progress_and_can_be_abandoned(model, tmp_path, small_batches):
    class Progress(Reporter):
        done = 0

        def progress(self, stage, done, total, unit):
            self.done = done

    (tmp_path / "a.jsonl").write_text(jsonl(numbered_rows(100)))
    progress = Progress()
    items = source_for(model, tmp_path / "a.jsonl", workers=2).read(progress)
    assert [next(items).id for _ in range(7)][-1] == "row-7"
    assert (progress.done, len(workers())) == (6, 2)
    items.close()
    assert not workers()


def test_workers_run_only_a_little_ahead():
    jobs = iter(range(1000))
    results = map_in_workers(str, jobs, 2)
    assert next(results) == "0"
    results.close()
    assert next(jobs) < 10


def test_a_refusal_in_a_worker_reaches_the_caller(model_with, small_batches):
    with pytest.raises(UsageError, match="ships no chat template"):
        prepare(model_with(None), [{"text": "Hello"}] * 5 + [chat("Q", "A")], workers=2)


def test_a_dead_worker_is_an_error():
    with pytest.raises(SpeccacheError, match=r"exit code 7.*--workers 1"):
        list(map_in_workers(os._exit, [7], 1))


def test_busy_workers_die_with_a_killed_parent_that_has_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time\n"
        "from speccache_prompts.pool import map_in_workers\n"
        "for _ in map_in_workers(time.sleep, [0, 600, 600], 2):\n"
        "    print('working', flush=True)\n"
    )
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"working\n"
        children = psutil.Process(run.pid).children()
        run.kill()
    assert len(children) == 2
    for _ in range(300):
        _, children = psutil.wait_procs(children, timeout=0.1)
        children = [child for child in children if not is_zombie(child)]
    for child in children:
        child.kill()
    assert not children


def absolute_values(numbers):
    return list(map_in_workers(abs, numbers, 1))


def test_workers_start_in_a_daemonic_process():
    with multiprocessing.get_context("spawn").Pool(1) as daemons:
        assert daemons.apply(absolute_values, ([-1, -2],)) == [1, 2]


def is_zombie(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["bytes", "gpt2", "pieces"])
def test_a_worker_tokenises_as_the_main_process_does(model_with, monkeypatch, kind):
    model = model_with(PLAIN, kind=kind)
    rows = [chat("Hello there", " yes", "And?", "\n\nRome."), {"text": "Hello<|end|>there"}]
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    expected = prepare(model, rows).values
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert prepare(model, rows).values == expected
