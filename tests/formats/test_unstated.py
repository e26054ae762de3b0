"""What a peer's files do not say is asked for or checked, and never taken on trust."""

import json
import os
import shutil

import pytest
import torch

import speccache
from speccache import Dataset, UsageError
from tests.formats.helpers import (
    LAYERS,
    Listener,
    assert_same,
    edit_torch_file,
    topk,
    write_ours,
    write_peers,
)
from tests.support.caches import Crash, files_of, flip_bit


@pytest.mark.parametrize("held", [2, 3, 6])
def test_dflash_files_show_how_many_layers_they_hold(held, tmp_path):
    torch.manual_seed(0)
    stream = torch.randn(40, held, 384).cumsum(1)
    sample = {"input_ids": torch.arange(40), "loss_mask": torch.ones(40)}
    torch.save(sample | {"hidden_states": stream.flatten(1)}, tmp_path / "data_0.ckpt")
    assert torch.equal(Dataset(tmp_path, source_layers=range(held))[0]["aux_hidden"], stream)
    for count in {1, 2, 3, 4, 6, 12} - {held}:
        with pytest.raises(UsageError, match=f"those of {held} layers, 384 wide each"):
            Dataset(tmp_path, source_layers=range(count))


def test_a_modelopt_file_may_lack_its_mask_only_in_a_dump_that_is_warned_of(tmp_path):
    _, theirs = write_peers(tmp_path, "modelopt")
    edit_torch_file(theirs / "s2.pt", lambda members: members.pop("loss_mask"))
    with pytest.raises(speccache.DamagedCacheError, match=r"s2\.pt: .* has no loss_mask"):
        Dataset(theirs, **LAYERS)[2]
    edit_torch_file(theirs / "s0.pt", lambda members: members.pop("loss_mask"))
    report = speccache.convert(theirs, tmp_path / "out", **LAYERS)
    assert "supervises every token" in report["warnings"][0]
    assert Dataset(tmp_path / "out")[2]["loss_mask"].all()


def test_distillkits_pad_token_is_asked_for_and_a_doubtful_one_warned_of(tmp_path):
    ours = write_ours(tmp_path / "ours", [5], topk(3, "float32", kind="raw", rows="all"))
    theirs, last = tmp_path / "theirs", int(Dataset(ours)[0]["input_ids"][-1])
    speccache.convert(ours, theirs, to="distillkit")
    (theirs / ".speccache-export.json").unlink()
    with pytest.raises(UsageError, match=f"--pad-id .* 1 end in token {last}"):
        Dataset(theirs)
    for pad_id, tokens in (last, 4), (last + 1, 5):
        report = speccache.convert(theirs, tmp_path / "out", pad_id=pad_id, dry_run=True)
        assert report["tokens"] == tokens
        assert ("another pad token" in report["warnings"][0]) == (pad_id != last)


@pytest.mark.parametrize(
    ("family", "is_plain"), [("qwen3_moe", True), ("phi", False), ("gemma2", False), (None, False)]
)
def test_automodels_head_is_served_only_where_it_is_known_to_be_whole(family, is_plain, tmp_path):
    _, theirs = write_peers(tmp_path, "automodel")
    manifest = json.loads((theirs / "manifest.json").read_text())
    (theirs / "manifest.json").write_text(json.dumps(manifest | {"target_model_type": family}))
    assert (Dataset(theirs, pad_id=49).manifest.head is not None) == is_plain


@pytest.mark.parametrize("to", ["speccache", "specforge"])
def test_a_resume_notices_any_edit_of_a_file_and_can_take_a_copy(to, tmp_path):
    _, theirs = write_peers(tmp_path, "deepspec", lengths=[2000] * 3)
    out, options = tmp_path / "out", {"shard_tokens": 1} if to == "speccache" else {"to": to}

    def crash(stage, done):
        if stage == "convert" and done > 2000:
            raise Crash

    with pytest.raises(Crash):
        speccache.convert(theirs, out, reporter=Listener(crash), **options)
    copy = shutil.copytree(theirs, tmp_path / "copy")
    os.utime(copy / "samples.idx", (1, 1))
    # In the first sample, which is converted already, and in none of the bytes that are hashed.
    flip_bit(theirs / "shard-00000.bin", 50_000)
    os.utime(theirs / "shard-00000.bin", (2**32, 2**32))
    with pytest.raises(speccache.IdentityError, match=r"newest is shard-00000\.bin"):
        speccache.convert(theirs, out, **options)
    with pytest.raises(speccache.IdentityError, match=f"delete {out}/runs/source-times"):
        speccache.convert(copy, out, **options)
    (out / "runs/source-times").unlink()
    speccache.convert(copy, out, **options)
    assert_same(Dataset(out), Dataset(copy))
    assert "runs/source-times" not in files_of(out, runs=True)
