"""The producer of docs/producers.md, built and installed as a distribution of its own."""

import json

import pytest
import torch

import speccache
from speccache.plugin import Producer
from speccache.testing import check_producer
from tests.support.caches import TARGET, hidden, make_values
from tests.support.commands import run_python
from tests.support.docs import code_blocks
from tests.support.models import conversations, make_tokenizer, save_rows


def test_a_separate_distribution_plugs_a_producer_in(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/running_mean.py").write_text(code_blocks("docs/producers.md", "python")[0])
    (tmp_path / "source/pyproject.toml").write_text(code_blocks("docs/producers.md", "toml")[0])
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python("-m", "pip", "install", *offline, "--target", tmp_path / "site", tmp_path / "source")

    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    data = save_rows(tmp_path / "rows.jsonl", conversations(3))
    flags = [
        "--model",
        tmp_path / "tokenizer",
        "--data",
        data,
        "--out",
        tmp_path / "cache",
        "--json",
    ]
    engine = ["--engine", "running-mean", "--engine-option", "seed=1"]
    stdout, _ = run_python(
        "-m", "speccache", "capture", *flags, *engine, PYTHONPATH=tmp_path / "site"
    )
    identity = json.loads(stdout)["identity"]
    assert (identity["engine"], identity["table_seed"]) == ("running-mean", 1)

    table = torch.randn(50_000, 16, generator=torch.Generator().manual_seed(1))
    sample = speccache.Dataset(tmp_path / "cache")[2]
    torch.testing.assert_close(
        sample["running_mean"][-1], table[sample["input_ids"]].mean(0).bfloat16()
    )


class Steady(Producer):
    recipe = speccache.Recipe(hidden(), {}, target=TARGET)

    def forward(self, batch):
        return [make_values(hidden(), prompt) for prompt in batch]


class Stateful(Steady):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return [{name: t * self.calls for name, t in v.items()} for v in super().forward(batch)]


class Forgetful(Steady):
    def forward(self, batch):
        return super().forward(batch)[:-1]


def test_the_kit_passes_a_sound_producer_and_fails_others(tmp_path):
    check_producer(Steady, tmp_path / "a")
    with pytest.raises(AssertionError, match="depend on more than the batch"):
        check_producer(Stateful, tmp_path / "b")
    with pytest.raises(speccache.CaptureError, match="too few"):
        check_producer(Forgetful, tmp_path / "c")
