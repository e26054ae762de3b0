"""The same checks on peers' caches and on lossy ones."""

import pytest
import torch

import speccache
from tests.meaning.helpers import NO_TOPK, causes, rewrite, shift, without
from tests.support.commands import run, run_json
from tests.support.models import TOKENIZER_SIZE, save_model


def export(cache, folder, to):
    """Leave no record of the export, as if the peer had written it."""
    speccache.convert(cache, folder, to=to)
    (folder / ".speccache-export.json").unlink()
    return folder


@pytest.mark.parametrize(
    ("to", "flags"),
    [
        ("deepspec", []),
        pytest.param("automodel", ["--pad-id", 0], marks=pytest.mark.slow),
        pytest.param("specforge", ["--source-layers", "1,3,4"], marks=pytest.mark.slow),
        ("speculators", ["--source-layers", "1,3,4"]),
        pytest.param(
            "modelopt", ["--from", "modelopt", "--source-layers", "1,3,4"], marks=pytest.mark.slow
        ),
        ("distillkit", ["--pad-id", 0]),
    ],
)
def test_a_peers_sound_cache_passes_and_has_a_page(cache, model, rows, tmp_path, to, flags):
    if to == "distillkit":
        # Its files name no tokenizer, so its rows are held against all logits. A random model,
        # unlike a trained one, gives those that pad the vocabulary their share of the mass.
        model = save_model(tmp_path / "model", vocab_size=TOKENIZER_SIZE)
        cache = tmp_path / "cache"
        speccache.capture(model=model, data=rows, out=cache, fields="topk", topk_rows="all")
    folder = export(cache, tmp_path / "peer", to)
    report = run_json("validate", folder, "--teacher", model, *flags)
    assert [report["judgements"][-1][key] for key in ("check", "verdict")] == ["teacher", "passed"]
    shown = run_json("inspect", folder, "--html", tmp_path / "a.html", "--sample", 2, *flags)
    assert shown["sample"]["input_ids"] == speccache.Dataset(cache)[2]["input_ids"].tolist()
    assert f"format {shown['format']}" in (tmp_path / "a.html").read_text()
    assert f"complete, format {shown['format']}" in run("inspect", folder, *flags).stdout


def test_speculators_own_layer_numbers_are_found_to_be_one_too_high(cache, model, tmp_path):
    folder = export(cache, tmp_path, "speculators")
    assert causes(folder, teacher=model, source_layers="2,4,5") == [
        f"slot {slot} is layer {layer}, not {layer + 1}" for slot, layer in enumerate((1, 3, 4))
    ]


def test_a_dump_of_modelopts_vllm_script_taken_for_its_other_one(cache, model, tmp_path):
    folder = export(cache, tmp_path, "modelopt-vllm")
    for file in folder.glob("*.pt"):
        # That script does not set the flag.
        torch.save(
            {k: v for k, v in torch.load(file).items() if k != "hidden_states_prenorm"}, file
        )
    declared = {"teacher": model, "source_layers": "1,3,4"}
    assert causes(folder, source_format="modelopt-vllm", **declared) == []
    assert causes(folder, source_format="modelopt", **declared) == [
        "the final state is from before the norm"
    ]


def test_a_shifted_sparse_dump_with_no_stated_temperature(model, rows, tmp_path):
    cache = tmp_path / "cache"
    speccache.capture(
        model=model, data=rows, out=cache, fields="topk", temperature=0.7, topk_rows="all"
    )
    assert causes(export(cache, tmp_path / "sound", "modelopt-sparse"), teacher=model) == []
    late = rewrite(cache, tmp_path / "late", shift(-1, "topk_ids", "topk_logprobs"))
    assert causes(export(late, tmp_path / "peer", "modelopt-sparse"), teacher=model) == [
        "rows are shifted by one in top-k: row t holds what belongs in row t-1"
    ]


def test_a_peers_damaged_sample_does_not_keep_the_others_from_being_judged(cache, model, tmp_path):
    folder = export(cache, tmp_path, "specforge")
    next(folder.rglob("data_5.ckpt")).write_bytes(b"")
    found = speccache.validate(folder, teacher=model, source_layers="1,3,5")
    assert found.problems[0].sample == 5
    assert [str(problem) for problem in found.problems[1:]] == ["slot 2 is layer 4, not 5"]


def test_a_draft_is_held_against_a_peers_cache(cache, tmp_path):
    folder = export(cache, tmp_path, "deepspec")
    fit = speccache.validate(folder, draft={"target_layer_ids": [1, 2], "mask_token_id": 1}).fit
    assert "the cache lacks 2" in fit.misfits[0] and "occurs in the data" in fit.misfits[1]
    assert any("pad and EOS" in part for part in fit.unchecked)
    with pytest.raises(speccache.PreflightError, match="270 is the pad token"):
        speccache.check_fit(
            folder, {"target_layer_ids": [1], "mask_token_id": 270, "pad_token_id": 270}
        )


def test_a_lossy_cache_is_allowed_its_error_and_no_more(cache, model, tmp_path):
    lossy, copy = tmp_path / "lossy", tmp_path / "copy"
    speccache.convert(cache, lossy, codec="compact:10%")
    speccache.convert(lossy, copy, codec="raw")
    assert causes(lossy, teacher=model) == causes(copy, teacher=model) == []
    error = speccache.Dataset(lossy).manifest.row_errors()["last_hidden"]
    assert error.mean > 0.05 and f"mean {error.mean:.2%}" in run("inspect", lossy).stdout
    assert "have been through compact:10%" in run("inspect", copy).stdout

    fields = NO_TOPK | without("last_hidden_prenorm") | {"aux_hidden": {"layers": (1, 3, 5)}}
    bad = rewrite(
        cache,
        tmp_path / "bad",
        lambda s: s.update(last_hidden=s["last_hidden_prenorm"]),
        fields=fields,
    )
    speccache.convert(bad, tmp_path / "bad-lossy", codec="compact:2.5%")
    found = causes(tmp_path / "bad-lossy", teacher=model)
    assert found[0].startswith("the final state is from before the norm, or")
    assert found[1:] == ["slot 2 is layer 4, not 5", "the final state is from before the norm"]
