"""A trained target in bf16: no false alarm, and each planted fault by name."""

import pytest
import torch

import speccache
from speccache.checks.teacher.settings import Teacher
from tests.meaning.helpers import ALL_FIELDS, NO_TOPK, causes, rewrite, shift, without
from tests.support.caches import REPOSITORY

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = Teacher(MODEL, samples=2, device="cpu")
FINAL_ALONE = NO_TOPK | without("last_hidden_prenorm")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    out, data = tmp_path_factory.mktemp("real"), REPOSITORY / "examples/conversations.jsonl"
    speccache.capture(
        model=MODEL, data=data, out=out, fields=ALL_FIELDS, layers="1,8,17,27", topk_rows="all"
    )
    return out


@pytest.mark.parametrize("codec", ["raw", "compact:2.5%"])
def test_every_check_passes(real, tmp_path, codec):
    speccache.convert(real, tmp_path, codec=codec)
    found = speccache.validate(tmp_path, teacher=TEACHER)
    assert [j.verdict for j in found.judgements] == ["passed"] * 7 and not found.warnings


@pytest.mark.parametrize("by", [-2, -1, 1, 2])
def test_a_shift_needs_no_teacher(real, tmp_path, by):
    rewrite(real, tmp_path, shift(by, "last_hidden"), fields=FINAL_ALONE)
    (cause,) = causes(tmp_path)
    assert "shifted" in cause and f"row t{by:+d}" in cause


def test_a_dump_that_comes_late_needs_no_head(real, tmp_path):
    rewrite(real, tmp_path, shift(-1, "topk_ids", "topk_logprobs"), head=None)
    (cause,) = causes(tmp_path)
    assert cause.startswith("rows are shifted by one in top-k")


def test_the_norm_and_a_layer(real, tmp_path):
    fields = FINAL_ALONE | {"aux_hidden": {"layers": (1, 8, 18, 27)}}
    rewrite(real, tmp_path, lambda s: s.update(last_hidden=s["last_hidden_prenorm"]), fields=fields)
    alone, *taught = causes(tmp_path, teacher=TEACHER)
    assert alone.startswith("the final state is from before the norm, or")
    assert taught == ["slot 2 is layer 17, not 18", "the final state is from before the norm"]


def test_a_final_state_that_nearly_always_has_the_right_best_token(real, tmp_path):
    dataset, agreed = speccache.Dataset(real), []

    def nudge(sample):
        state = sample["last_hidden"].float()
        mixed = dataset.head.normalize(
            sample["last_hidden_prenorm"] + 0.1 * sample["aux_hidden"][:, 3]
        )
        agreed.append(dataset.logits(mixed.float()).argmax(-1) == dataset.logits(state).argmax(-1))
        sample["last_hidden"] = mixed

    rewrite(real, tmp_path, nudge, fields=FINAL_ALONE)
    assert torch.cat(agreed).float().mean() > 0.9 and causes(tmp_path) == []
    (cause,) = causes(tmp_path, teacher=TEACHER)
    assert "before a last step" in cause
