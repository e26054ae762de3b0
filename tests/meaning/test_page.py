"""`inspect --html`."""

from html.parser import HTMLParser

import numpy as np
import pytest
import torch

import speccache
from speccache.format import paths
from tests.meaning.helpers import rewrite, without, write
from tests.support import caches
from tests.support.commands import run, run_json
from tests.support.models import save_rows

NASTY = '</pre><script>alert("x")</script><img src=x onerror=y>&amp; {0} [red]\x1b[2J\u202e'
SHOWN = NASTY.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text, self.marked = [], set(), "", []
        self._in_mark = False
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()
        self._in_mark = tag == "mark"

    def handle_endtag(self, tag):
        self._in_mark = False

    def handle_data(self, text):
        self.text += text
        self.marked += [text] * self._in_mark


def survey(cache, tmp_path, *flags):
    return run_json("inspect", cache, "--html", tmp_path / "page.html", *flags)["survey"]


def test_users_text_stays_text_in_the_page_and_in_the_terminal(model, tmp_path):
    turns = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": NASTY}]
    rows = [{"id": NASTY, "source": NASTY, "messages": turns}, {"id": NASTY, "messages": turns[:1]}]
    data, cache = save_rows(tmp_path / "<i>.jsonl", rows), tmp_path / "<u>cache"
    speccache.capture(model=model, data=data, out=cache, max_reject_rate=1)
    found = survey(cache, tmp_path)
    page = Page(tmp_path / "page.html")
    assert not {"script", "img", "u", "a", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    # As a source, a reject, and a sample's id, source and text.
    assert page.text.count(SHOWN) == 5 and "<u>cache" in page.text and "<i>.jsonl" in page.text
    assert page.marked == ["marked", f"{SHOWN}<end>"]
    assert [reject["count"] for reject in found["rejects"]] == [1]
    text = run("inspect", cache, "--sample", 0).stdout
    assert text.count(SHOWN) == 3 and "\x1b" not in text


def test_the_figures_are_those_of_the_samples(tmp_path):
    random, width = torch.Generator().manual_seed(0), 32
    samples = []
    for length, source in ((10, "a"), (30, "b"), (50, "a")):
        states = torch.randn(length, width, generator=random)
        states[:, 7] *= 40
        states[0, 3] = 9000
        ids = torch.arange(length)
        samples.append(
            {"input_ids": ids, "loss_mask": ids >= 5, "last_hidden": states, "source": source}
        )
    fields = caches.hidden("float32", width=width)[1:]
    found = survey(write(tmp_path / "cache", samples, fields, caches.TARGET), tmp_path)
    assert found["sources"] == [
        {"source": "a", "samples": 2, "tokens": 60, "supervised": 50},
        {"source": "b", "samples": 1, "tokens": 30, "supervised": 25},
    ]
    lengths = found["lengths"]
    assert (np.flatnonzero(lengths["counts"]) * lengths["step"]).tolist() == [10, 30, 50]
    (states,) = found["states"]
    norms = torch.cat([sample["last_hidden"][1:] for sample in samples]).norm(dim=1)
    assert states["norm"]["median"] == pytest.approx(float(norms.median()))
    assert (states["outlier_channels"], states["largest_value"]) == ([7], 9000)
    assert states["first_token_norm"] == pytest.approx(9000, rel=1e-3) and found["entropy"] is None


def test_the_entropy_is_the_teachers(oracle, tmp_path):
    def few(sample):
        sample["loss_mask"] = (torch.arange(80) >= 40) & (torch.arange(80) < 50)

    dataset = speccache.Dataset(rewrite(oracle, tmp_path / "head", few))
    rewrite(oracle, tmp_path / "top-k", few, fields=without("last_hidden"), head=None)
    following = torch.cat([sample["input_ids"][40:50] for sample in dataset])
    for name, logits in (
        ("head", dataset.logits(torch.cat([s["last_hidden"][39:49] for s in dataset]).float())),
        ("top-k", torch.cat([sample["topk_logprobs"][39:49] for sample in dataset])),
    ):
        found = survey(tmp_path / name, tmp_path)["entropy"]
        expected = torch.distributions.Categorical(logits=logits).entropy().mean()
        best = torch.cat([sample["topk_ids"][39:49, 0] for sample in dataset])
        assert (found["from"], found["rows"]) == (name, 160)
        assert found["mean"] == pytest.approx(float(expected), rel=1e-3)
        assert found["agreement"] == pytest.approx(float((best == following).float().mean()))


def test_a_chosen_sample_comes_first_and_many_sources_are_summed(tmp_path):
    prompts = [speccache.Prompt(f"s{n}", [1], [n % 2], source=f"source {n}") for n in range(40)]
    caches.write_cache(tmp_path / "cache", prompts, head=caches.make_head())
    found = survey(tmp_path / "cache", tmp_path, "--sample", -2)
    assert [sample["index"] for sample in found["samples"]][:2] == [38, 0]
    assert found["sources"][-1] == {"source": None, "samples": 16, "tokens": 16, "supervised": 8}


def test_no_other_file_is_written_over(oracle, tmp_path):
    before = caches.files_of(oracle)
    for name in ("plan.json", "rejects.jsonl"):
        assert "is no page" in run("inspect", oracle, "--html", oracle / name, code=2).stderr
    for place in (tmp_path, tmp_path / "absent/page.html"):
        assert "a folder that exists" in run("inspect", oracle, "--html", place, code=2).stderr
    assert caches.files_of(oracle) == before


def test_no_figure_comes_from_a_damaged_head(tmp_path):
    cache = tmp_path / "cache"
    caches.write_cache(cache, caches.make_prompts([9, 7]), head=caches.make_head())
    weights = cache / paths.WEIGHTS
    caches.flip_bit(weights, weights.stat().st_size - 2)
    error = run_json("inspect", cache, "--html", tmp_path / "page.html", code=1)["error"]
    assert "fails its checksum" in error and "speccache repair" in error
