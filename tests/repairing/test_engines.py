"""With the real producers, codecs and storage, where the other tests have a toy."""

import json
import shutil

import pytest
import torch

import speccache
from speccache import IdentityError
from tests.repairing import toy
from tests.repairing.test_salvage import assert_holds, samples_of
from tests.repairing.toy import SHARDS, damage_state
from tests.sglang.fake import LAYERS, Fake
from tests.storage.test_s3 import published, server, url  # noqa: F401
from tests.support.caches import files_of, flip_bit
from tests.support.commands import run, run_json, torchrun
from tests.support.models import TEMPLATE, conversations, save_model, save_rows

slow = pytest.mark.slow


@pytest.fixture
def inputs(tmp_path):
    return {
        "model": save_model(tmp_path / "llama"),
        "data": save_rows(tmp_path / "rows.jsonl", conversations(9)),
        "shard_tokens": 120,
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"fields": "aux,prenorm,topk", "layers": "-1,2,final", "top_k": 4, "temperature": 0.7},
        {"generate": True, "max_new_tokens": 6, "sampling_seed": 5, "dtype": "fp32"},
    ],
)
def test_a_forward_gives_the_same_bytes_with_no_flag(inputs, tmp_path, settings):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE + " ")
    rows = {"seed": 2, "limit": 8, "max_length": 60, "template_options": {"unread": 1}}
    cache = tmp_path / "cache"
    speccache.capture(**inputs | rows | settings, chat_template=template, out=cache)
    original = files_of(cache)
    for name in ("runs", "target"):
        shutil.rmtree(cache / name)
    (cache / SHARDS[1]).unlink()
    run("repair", cache)
    assert files_of(cache) == original

    for path in (inputs["data"], template):
        path.unlink()
    damage_state(cache, 0)
    run("repair", cache)
    assert files_of(cache) == original

    damage_state(cache, 0)
    other = save_model(tmp_path / "other", seed=1)
    assert "weights.model.safetensors" in run("repair", cache, "--model", other, code=1).stderr


@pytest.mark.parametrize(
    "codec",
    ["compact:2.5%", pytest.param("lossless", marks=slow), pytest.param("int8", marks=slow)],
)
def test_every_codec_is_repaired_salvaged_and_merged(tmp_path, codec):
    cache = toy.capture(tmp_path, codec=codec)
    original, truth = files_of(cache), samples_of(cache)
    lossy = [codec] * (codec != "lossless")
    damage_state(cache, 1)
    saved = speccache.salvage(cache, tmp_path / "saved")
    assert_holds(tmp_path / "saved", truth, ["s0", "s2", "s3", "s4"])
    assert saved.manifest.lossy_codecs() == lossy
    (tmp_path / "cache.json").unlink()
    speccache.repair(cache)
    assert files_of(cache) == original

    raw = toy.capture(tmp_path, "raw", rows=1)
    if lossy:
        with pytest.raises(IdentityError, match=f'codec: .* has "{codec}", .* has "exact"'):
            speccache.merge([cache, raw], tmp_path / "both")
    both = speccache.merge([cache, raw], tmp_path / "both", allow=["codec"] * len(lossy)).manifest
    assert both.row_errors() == speccache.Dataset(cache).manifest.row_errors()
    assert both.lossy_codecs() == lossy and speccache.validate(tmp_path / "both").valid
    again = toy.capture(tmp_path, "again")
    with pytest.raises(speccache.PreflightError, match="5 of the 5 samples"):
        speccache.merge([cache, again], tmp_path / "twice", allow=["codec"])


@slow
def test_torchrun_repairs_a_merged_cache_of_a_sharded_target(inputs, tmp_path):
    more = save_rows(tmp_path / "more.jsonl", conversations(4, seed=1))
    for name, data in (("a", inputs["data"]), ("b", more)):
        speccache.capture(**inputs | {"data": data}, out=tmp_path / name, device="cpu")
        # Sharding changes no bit, so this spares two launches.
        (path,) = (tmp_path / name).glob("runs/*.json")
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"settings": record["settings"] | {"fsdp": 2}}))
    cache = tmp_path / "both"
    speccache.merge([tmp_path / "a", tmp_path / "b"], cache, copy=True)
    original = files_of(cache)
    damage_state(cache, 0)
    max(cache.glob("shards/*")).unlink()
    assert "--fsdp 2 needs 2 ranks" in run("repair", cache, code=2).stderr
    stdout, _ = torchrun(2, "-m", "speccache", "repair", cache, "--stall-timeout", 240)
    assert stdout.count("has its original digest") == 1
    assert files_of(cache) == original


@slow
def test_an_sglang_cache_needs_its_server_named(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", torch.float32)
    data, cache = save_rows(tmp_path / "rows.jsonl", conversations(3)), tmp_path / "cache"
    with Fake(model, tmp_path / "spool") as fake:
        settings = {"engine": "sglang", "url": fake.url, "layers": LAYERS, "shard_tokens": 1}
        speccache.capture(model=model, data=data, out=cache, **settings)
        original = files_of(cache)
        damage_state(cache, 1)
        (cache / "target/weights.safetensors").unlink()
        assert "needs --url" in run("repair", cache, code=2).stderr
        run("repair", cache, "--url", fake.url)
    assert files_of(cache) == original


@pytest.mark.s3
def test_object_storage_merges_on_the_server_and_repairs(server, url, tmp_path, engine):  # noqa: F811
    parts = [toy.capture(tmp_path, f"p{n}", rows=n, out=f"{url}/p{n}") for n in (0, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("speccache.storage.Store.take", lambda *a, **k: pytest.fail("downloaded"))
        run("merge", *parts, "--out", both := f"{url}/both")
    local = [toy.capture(tmp_path, f"p{n}", rows=n) for n in (0, 1)]
    speccache.merge(local, tmp_path / "both")
    assert published(server, both) == files_of(tmp_path / "both")

    flip_bit(local[0] / SHARDS[0], 900)
    damaged = (local[0] / SHARDS[0]).read_bytes()
    server.client.pipe_file(f"{both}/{SHARDS[0]}", damaged)
    engine.device = "H100"
    run("repair", both, code=1)
    report = run_json("repair", both, "--accept-new-digest")
    files = server.files_of(both)
    assert damaged in [files[name] for name in report["set_aside"]]
    assert not [name for name in files if name.startswith("runs/repair")]
    assert run_json("validate", both)["digest"] == report["digest"] != report["original_digest"]
