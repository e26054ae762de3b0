"""Choosing a codec, foretelling its size, and measuring what it cost."""

from functools import partial

import pytest
import torch

import speccache
from speccache.format.codec import Codec
from speccache.plugin import HeadInfo
from speccache.reporting import format_bytes
from tests.codecs.helpers import WIDTH, read, row_errors, states, write
from tests.codecs.test_prefixes import PROMPTS
from tests.support.caches import VOCABULARY, hidden, make_prompts
from tests.support.commands import run_python


@pytest.mark.parametrize(
    ("text", "spelt", "error"),
    [
        ("compact", "compact", 0.01),
        ("compact:1%", "compact", 0.01),
        (" Compact : 2.3 %", "compact:2.3%", 0.023),
        ("compact:0.007", "compact:0.7%", 0.007),
    ],
)
def test_an_error_is_a_percentage_or_a_fraction(text, spelt, error):
    codec = Codec.parse(text)
    assert (str(codec), codec.settings) == (spelt, {"error": error, "version": 2})
    assert Codec.parse(spelt) == codec


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fp8", "no codec"),
        ("int8:1%", "no setting"),
        *((f"compact:{bad}", "from 0.2% to 10%") for bad in ("2", "", "nan", "inf", "0", "2,5%")),
    ],
)
def test_a_wrong_codec_is_refused(text, cause):
    with pytest.raises(speccache.UsageError, match=f"--codec: .*{cause}"):
        speccache.CaptureSettings.parse({"model": "m", "data": "d", "out": "o", "codec": text})


@pytest.mark.parametrize("other", ["raw", "int8", "compact:2%"])
def test_a_resume_under_another_codec_is_refused(tmp_path, other):
    write(tmp_path, PROMPTS[:1], "compact")
    with pytest.raises(speccache.IdentityError, match="codec"):
        write(tmp_path, PROMPTS[:1], other)


def test_the_expected_sizes_count_shared_prefixes(tmp_path):
    recipe = speccache.Recipe(hidden(layers=(0, 1), width=512), {})
    preflight = speccache.Writer(tmp_path / "dry", PROMPTS, recipe, codec="compact:2%").preview()
    expected = preflight.bytes_by_codec
    assert list(expected) == [
        "raw",
        "lossless",
        "int8",
        "compact",
        str(Codec.parse("compact:draft")),
        "compact:2%",
    ]
    assert preflight.plan.planned_bytes == expected["compact:2%"]
    for codec, size in expected.items():
        write(tmp_path / codec, PROMPTS, codec, lambda p: states(p.input_ids, 512))
        found = sum(speccache.Dataset(tmp_path / codec).manifest.sizes().values())
        assert size == pytest.approx(found, rel=0.15), codec


def test_a_size_that_rests_on_shared_prefixes_comes_with_the_size_without(tmp_path):
    recipe = speccache.Recipe(hidden(layers=(0, 1), width=512), {})
    apart = make_prompts([len(prompt) for prompt in PROMPTS])
    shared, unshared = (
        speccache.Writer(tmp_path, prompts, recipe, codec="lossless").preview()
        for prompts in (PROMPTS, apart)
    )
    assert not unshared.warnings
    [warning] = shared.warnings
    assert f"takes up to {format_bytes(unshared.plan.planned_bytes)}." in warning


def test_diff_gives_row_error_tvd_and_agreement(tmp_path):
    weight = torch.randn(VOCABULARY, WIDTH, generator=torch.Generator().manual_seed(0)) / 8
    head = speccache.Head(HeadInfo(num_logits=VOCABULARY), weight, weight)
    for name, codec in (("raw", "raw"), ("lossy", "compact:10%")):
        write(tmp_path / name, make_prompts([200, 101]), codec, head=head)
    given, decoded = read(tmp_path / "raw"), read(tmp_path / "lossy")
    p, q = ((torch.cat(rows)[:, -1].float() @ weight.T).softmax(-1) for rows in (given, decoded))
    tvd, agrees = (p - q).abs().sum(-1) / 2, (p.argmax(-1) == q.argmax(-1)).float()
    assert 0.5 < agrees.mean() < 1

    found = speccache.diff(tmp_path / "raw", tmp_path / "lossy")
    assert not found.same and "codec: raw against compact:10%" in found.notes
    measured = found.predictions
    assert measured.rows == len(tvd) and str(measured) in found.differences
    assert (measured.mean_tvd, measured.max_tvd, measured.top1_agreement) == pytest.approx(
        (float(tvd.mean()), float(tvd.max()), float(agrees.mean())), rel=1e-4
    )
    means = [column.mean_relative_error for column in found.columns]
    assert means == pytest.approx(row_errors(given, decoded).mean(0).tolist(), rel=0.02)


def test_diff_meets_all_positions_in_samples_of_one_length(tmp_path):
    weight = torch.eye(VOCABULARY, WIDTH)
    head = speccache.Head(HeadInfo(num_logits=VOCABULARY), weight, weight)

    def certain(prompt, later_token):
        rows = torch.zeros(16, 2, WIDTH)
        rows[:4, :, 0] = rows[4:, :, later_token] = 50
        return rows

    for token in (0, 1):
        given = partial(certain, later_token=token)
        write(tmp_path / f"{token}", make_prompts([16] * 40), "raw", given, head=head)
    found = speccache.diff(tmp_path / "0", tmp_path / "1", logit_rows=40).predictions
    assert found.rows == 40
    assert (found.mean_tvd, found.top1_agreement) == pytest.approx((0.75, 0.25), abs=0.06)


def test_a_raw_cache_is_checked_without_numba():
    script = (
        "import sys, speccache; assert speccache.validate('spec/golden/v1-raw').valid;"
        "print('numba' in sys.modules)"
    )
    assert run_python("-c", script)[0].strip() == "False"
