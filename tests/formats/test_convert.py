"""`speccache convert`: choosing, refusing early, resuming."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import speccache
from speccache import Field, PreflightError
from speccache.plugin import Reject
from speccache_peers.formats import writing
from tests.formats.helpers import (
    EXPORTING,
    LAYERS,
    MODEL,
    Listener,
    assert_same,
    edit_torch_file,
    states,
    topk,
    write_ours,
    write_peers,
)
from tests.support import caches
from tests.support.caches import Crash, files_of, hidden, make_prompts, write_cache
from tests.support.commands import run, run_json
from tests.support.models import conversations, save_model, save_rows


def test_a_copy_keeps_the_digest_the_names_and_the_target(tmp_path):
    prompts = [
        dataclasses.replace(prompt, id="same", attributes={"finish_reason": str(number)})
        for number, prompt in enumerate(make_prompts([4, 300, 1]))
    ]
    fields = [*hidden(layers=(2, "final", -1)), *caches.topk(), Field(name="extra", dtype="uint16")]
    rejected = Reject(id="r", reason="too long")
    options = {"head": caches.make_head(), "identity": {"weights": {"a": "1"}}, "seed": 3}
    write_cache(tmp_path / "a", [*prompts, rejected], fields, **options)
    report = run_json("convert", tmp_path / "a", tmp_path / "b", "--shard-tokens", 5)
    first, second = speccache.Dataset(tmp_path / "a"), speccache.Dataset(tmp_path / "b")
    assert (report["digest"], report["rejected"]) == (first.manifest.digest, 1)
    assert (first.ids, first.sources) == (second.ids, second.sources)
    assert [first.attributes(n) for n in range(3)] == [second.attributes(n) for n in range(3)]
    assert first.head.info == second.head.info and first.head.weight.equal(second.head.weight)
    assert report["identity"]["weights"] == {"a": "1"}
    assert len(speccache.Loader([first, second], batch_size=1)) == 6


def test_fields_layers_and_samples_can_be_chosen(tmp_path):
    ours = write_ours(tmp_path / "ours", range(1, 9))
    flags = ["--fields", "aux", "--layers", "final,2", "--samples", "6:,1,:1"]
    assert "complete" in run("convert", ours, tmp_path / "part", *flags).stdout
    wanted = speccache.Dataset(ours, ["aux", "last"], ["final", 2])
    part = speccache.Dataset(tmp_path / "part")
    assert (part.fields, part.ids) == (wanted.fields, ("s6", "s7", "s1", "s0"))
    assert_same(part, [wanted[n] for n in (6, 7, 1, 0)])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--samples", "4"], "from 0 to 3"),
        (["--samples", "0-2"], "like 0:100"),
        (["--samples", "1,0:2"], "twice"),
        (["--layers", "1"], "no layer 1"),
        (["--fields", "last", "--layers", "0"], "add aux"),
        (["--to", "eagle"], "Choose among"),
        (["--to", "deepspec", "--codec", "int8"], "--codec has no effect"),
        (["--to", "modelopt", "--seq-length", "9"], "--seq-length has no effect"),
        (["--top-k", "3", "--to", "deepspec"], "--top-k has no effect"),
        (["--from", "deepspec"], "is a speccache cache"),
    ],
)
def test_a_wrong_flag_is_named(flags, words, tmp_path):
    ours = write_ours(tmp_path / "ours")
    assert words in run("convert", ours, tmp_path / "out", *flags, code=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fields", "to", "options", "words"),
    [
        (hidden("float16"), "deepspec", MODEL, "only bfloat16"),
        (hidden(), "deepspec", {}, "--model-name"),
        (hidden(layers=(0, "final")), "deepspec", MODEL, "no layer that means final"),
        (hidden(), "deepspec", MODEL | {"fields": "aux"}, "--fields leaves out"),
        (hidden(), "speculators", {}, "needs last_hidden_prenorm.*prenorm among --fields"),
        (hidden(), "specforge", {"layers": "final"}, "a numbered one among --layers"),
        (hidden(), "specforge-eagle3", {}, "exactly three"),
        (hidden(layers=(0, 3)), "modelopt", {}, "layer 3, the last"),
        (hidden(layers=(0, 3)), "automodel", EXPORTING["automodel"], "layer 3, the last"),
        (hidden(), "automodel", MODEL, "--pad-id"),
        (hidden(), "automodel", EXPORTING["automodel"] | {"seq_length": 8}, "longest has 9"),
        (hidden(), "modelopt-sparse", {}, "needs topk_ids"),
        (topk(2, "float16", kind="raw", rows="all"), "modelopt-sparse", {}, "raw top-k"),
        (topk(2, "float16", kind="raw", rows="supervised"), "distillkit", {}, "--topk-rows all"),
        (topk(2, "float16", kind="policy", rows="all"), "distillkit", {}, "--topk-kind raw"),
    ],
)
def test_what_a_format_needs_is_said_before_any_writing(fields, to, options, words, tmp_path):
    ours = write_ours(tmp_path / "ours", fields=fields)
    with pytest.raises(PreflightError, match=words):
        speccache.convert(ours, tmp_path / "out", to=to, **options)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_says_what_is_lost_and_writes_nothing(tmp_path):
    ours = write_ours(tmp_path / "ours")
    report = run_json("convert", ours, tmp_path / "out", "--to", "specforge-dflash", "--dry-run")
    assert "last_hidden, last_hidden_prenorm, the samples' ids" in report["warnings"][0]
    assert "the target's head" in report["warnings"][0]
    assert run_json("convert", ours, tmp_path / "out", "--dry-run")["tokens"] == 24
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("to", ["speccache", "deepspec"])
def test_only_a_free_folder_outside_the_source_is_written(to, tmp_path):
    ours, options = write_ours(tmp_path / "ours"), EXPORTING.get(to, {})
    (tmp_path / "link").symlink_to(ours)
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "notes.txt").write_text("mine")
    before = files_of(tmp_path, runs=True)
    for name, words in (
        ("ours", "never changed"),
        ("link/inner", "never changed"),
        ("used", "notes.txt.*DST"),
    ):
        with pytest.raises(speccache.SpeccacheError, match=words):
            speccache.convert(ours, tmp_path / name, to=to, **options)
    assert files_of(tmp_path, runs=True) == before


@pytest.mark.parametrize("to", ["speccache", "deepspec", "specforge", "modelopt"])
def test_a_resume_gives_the_same_files_and_only_of_the_same_source(to, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)
    _, theirs = write_peers(tmp_path, "modelopt")
    options = {"to": to, **LAYERS, **EXPORTING.get(to, {})}
    options |= {"shard_tokens": 1} if to == "speccache" else {}

    def crash(stage, done):
        if stage == "convert" and done > 14:
            raise Crash

    with pytest.raises(Crash):
        speccache.convert(theirs, tmp_path / "out", reporter=Listener(crash), **options)
    with pytest.raises(speccache.IncompleteCacheError):
        speccache.Dataset(tmp_path / "out")
    changed = shutil.copytree(theirs, tmp_path / "changed")
    edit_torch_file(changed / "s3.pt", lambda members: members["hidden_states"].neg_())
    for source, more in (changed, {}), (theirs, {"samples": "1:"}), (theirs, {"layers": [0]}):
        with pytest.raises(speccache.IdentityError):
            speccache.convert(source, tmp_path / "out", **options | more)
    counts = []
    listener = Listener(lambda stage, done: stage == "convert" and counts.append(done))
    speccache.convert(theirs, tmp_path / "out", reporter=listener, **options)
    assert counts[0] >= 14 and counts[-1] == 24
    speccache.convert(theirs, tmp_path / "unbroken", **options)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "unbroken")


@pytest.mark.parametrize("to", ["specforge", "speculators"])
def test_layers_in_an_order_that_no_server_gives_are_warned_of(to, tmp_path):
    ours = write_ours(tmp_path / "ours", fields=states(layers=(2, 0, 1)))
    for layers, warned in (None, True), ("0,1,2", False):
        report = speccache.convert(ours, tmp_path / "out", to=to, layers=layers, dry_run=True)
        assert any("Give --layers 0,1,2" in text for text in report["warnings"]) == warned


def test_a_merged_cache_of_two_splits_makes_a_readable_automodel_cache(tmp_path):
    parts = [
        write_ours(tmp_path / split, seed=seed, identity={"split": split})
        for seed, split in enumerate(["train", "test"])
    ]
    speccache.merge(parts, tmp_path / "both")
    speccache.convert(tmp_path / "both", tmp_path / "out", to="automodel", **EXPORTING["automodel"])
    assert_same(speccache.Dataset(tmp_path / "out"), speccache.Dataset(tmp_path / "both"))


def test_lossy_values_stay_known_as_lossy(tmp_path):
    ours = write_ours(tmp_path / "ours")
    assert not speccache.convert(ours, tmp_path / "int8", codec="int8")["warnings"]
    speccache.convert(tmp_path / "int8", tmp_path / "export", to="specforge")
    speccache.convert(tmp_path / "export", tmp_path / "raw")
    assert speccache.Dataset(tmp_path / "raw").manifest.lossy_codecs() == ["int8"]
    again = run_json("convert", tmp_path / "raw", tmp_path / "again", "--codec", "int8")
    assert "lossy already (int8)" in again["warnings"][0]


def test_the_drafts_vocabulary_is_the_most_frequent_supervised_tokens(tmp_path):
    ids = np.array([9, 9, 9, 30, 30, 30, 7, 7, 4, 20])
    prompt = speccache.Prompt("s", ids, ids != 9)
    write_cache(tmp_path / "ours", [prompt], states(layers=(0, 1, 2)), head=caches.make_head())
    for to in "specforge", "speculators", "automodel-eagle3":
        options = EXPORTING["automodel"] if "automodel" in to else {}
        speccache.convert(tmp_path / "ours", tmp_path / to, to=to, draft_vocab_size=3, **options)
    maps = torch.load(tmp_path / "specforge/vocab_mapping/vocab_mapping.pt", weights_only=True)
    assert maps["d2t"].tolist() == np.load(tmp_path / "speculators/d2t.npy").tolist() == [4, 6, 28]
    assert maps["t2d"].nonzero()[:, 0].tolist() == [4, 7, 30]
    frequencies = torch.load(tmp_path / "speculators/token_freq.pt", weights_only=True)
    assert frequencies == {30: 3, 7: 2, 4: 1, 20: 1}
    manifest = json.loads((tmp_path / "automodel-eagle3/manifest.json").read_text())
    assert manifest["selected_token_ids"] == [49, 30, 7]


@pytest.mark.parametrize("top_k", [None, 4])
def test_automodels_eagle3_rows_hold_the_next_positions_distribution(top_k, tmp_path):
    ours = write_ours(tmp_path / "ours", [6, 4], states("float32", (0, 1, 2)))
    options = EXPORTING["automodel"] | {"draft_vocab_size": 20, "top_k": top_k, "seq_length": 7}
    speccache.convert(ours, tmp_path / "out", to="automodel-eagle3", **options)
    selected = json.loads((tmp_path / "out/manifest.json").read_text())["selected_token_ids"]
    shard, sample = load_file(tmp_path / "out/shard-000000.safetensors"), speccache.Dataset(ours)[1]
    logits = sample["last_hidden"][1:] @ caches.make_head().weight.float().T
    probs = logits[:, selected].softmax(-1)
    assert shard["input_ids"][1].tolist() == [*sample["input_ids"][1:].tolist(), 49, 49, 49, 0]
    if top_k:
        values, indices = probs.topk(top_k)
        assert shard["target_probs_indices"][1, :3].tolist() == indices.tolist()
        probs = values / values.sum(-1, keepdim=True)
    torch.testing.assert_close(
        shard["target_probs_values" if top_k else "target_probs"][1, :3], probs
    )


def test_the_model_gives_an_import_its_norm_and_head(tmp_path):
    model = save_model(tmp_path / "model")
    data = save_rows(tmp_path / "rows.jsonl", conversations(3))
    fields = {"fields": "aux,last,prenorm", "layers": [0, 1]}
    speccache.capture(model=model, data=data, out=tmp_path / "ours", **fields)
    speccache.convert(tmp_path / "ours", tmp_path / "theirs", to="speculators")
    with pytest.raises(PreflightError, match="--model"):
        speccache.convert(tmp_path / "theirs", tmp_path / "on", to="specforge-dspark")
    run("convert", tmp_path / "theirs", tmp_path / "back", "--model", model)
    ours, back = speccache.Dataset(tmp_path / "ours"), speccache.Dataset(tmp_path / "back")
    assert_same(back, ours)
    assert back.logits(back[0]["last_hidden"]).equal(ours.logits(ours[0]["last_hidden"]))
    assert len(speccache.Loader([ours, back], batch_size=1)) == 6
    with pytest.raises(PreflightError, match="wide"):
        speccache.convert(write_ours(tmp_path / "toy"), tmp_path / "no", model=model)


def test_modelopts_file_names_keep_any_ids_and_their_order(tmp_path):
    ids = ("b", "../a+1", "b", "", "d2t", "é 10")
    prompts = [
        dataclasses.replace(p, id=n) for p, n in zip(make_prompts([2] * 6), ids, strict=True)
    ]
    write_cache(tmp_path / "ours", prompts)
    speccache.convert(tmp_path / "ours", tmp_path / "out", to="modelopt")
    assert speccache.Dataset(tmp_path / "out").ids == ids
    assert len(list((tmp_path / "out").glob("*.pt"))) == 6
