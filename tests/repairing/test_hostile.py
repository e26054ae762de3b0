"""A cache from a stranger gives a clear error, in bounded memory, and leads nowhere else."""

import gzip
import io
import os
import shutil
import struct
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import speccache
from speccache import DamagedCacheError, StorageError
from speccache.errors import DamagedFileError
from speccache.format import arrow, hashing
from speccache.format.codec import CODECS
from speccache.reading.description import read_description
from speccache.reading.index import parse_index
from speccache.storage import MemoryFile
from tests.fuzzing.forge import Forgery
from tests.fuzzing.targets import TARGETS, fuzz_cache, sound_cache, use_in_every_way, write_files
from tests.repairing.toy import SHARDS, damage_state
from tests.support.caches import files_of, reseal
from tests.support.commands import run

SPLICES = st.lists(st.tuples(st.integers(0, 1 << 16), st.binary(max_size=8)), max_size=4)


@pytest.mark.parametrize("name", ["document", "index", "tail", "block"])
@settings(max_examples=150)
@given(choice=st.integers(0, 255), splices=SPLICES, replaces=st.booleans())
def test_a_parser_raises_only_our_errors(name, choice, splices, replaces):
    target, first_inputs = TARGETS[name]
    inputs = first_inputs()
    data = inputs[choice % len(inputs)]
    for place, new in splices:
        start = place % (len(data) + 1)
        data = data[:start] + new + data[start + (len(new) if replaces else 3) :]
    target(data)


@settings(max_examples=30)
@given(st.binary(min_size=8, max_size=20))
def test_a_forged_cache_raises_only_our_errors(data):
    fuzz_cache(data)


@pytest.mark.parametrize("codec", CODECS)
def test_the_forger_gets_past_every_checksum(tmp_path, codec):
    forgery = Forgery(sound_cache(codec))
    forgery.lines[SHARDS[0]][1]["attributes"] = {"forged": True}
    folder = write_files(tmp_path / "cache", forgery.sealed())
    assert speccache.validate(folder).valid
    assert speccache.Dataset(folder).attributes(0) == {"forged": True}
    passed, uses = use_in_every_way(folder)
    assert passed == uses


def arrow_file(schema, batch, metadata=None, **options):
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_batch(batch, metadata)
    return sink.getvalue()


def test_a_compressed_index_is_not_unpacked():
    row = pa.ipc.open_file(sound_cache("raw")["index.arrow"]).read_all().to_pylist()[0]
    rows = pa.RecordBatch.from_pylist([row | {"id": "a" * 10**6}] * 10, arrow.INDEX_SCHEMA)
    bomb = arrow_file(arrow.INDEX_SCHEMA, rows, compression="zstd")
    assert len(bomb) < 5000 and pa.ipc.open_file(bomb).read_all().nbytes > 10**7
    with pytest.raises(DamagedFileError, match="it is compressed"):
        parse_index(bomb)


def test_an_index_cannot_list_one_batch_many_times():
    table, sink = pa.ipc.open_file(sound_cache("raw")["index.arrow"]).read_all(), io.BytesIO()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
        second = sink.tell()
        writer.write_table(table)
    data = sink.getvalue()
    place = data.rindex(struct.pack("<q", second))
    twice = data[:place] + data[place - 24 : place] + data[place + 24 :]
    assert len(parse_index(data)) == len(pa.ipc.open_file(twice).read_all()) == 6
    with pytest.raises(DamagedFileError, match="overlap"):
        parse_index(twice)


def peak_bytes(work, words):
    tracemalloc.start()
    try:
        with pytest.raises(DamagedCacheError, match=words):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_description_of_countless_lines_is_refused_before_it_is_split():
    text, schema = b"\n" * 10**6, pa.schema([("a", pa.uint8())])
    seal = hashing.checksum(text).encode()
    metadata = {arrow.DESCRIPTION_KEY: text, arrow.DESCRIPTION_CHECKSUM_KEY: seal}
    file = MemoryFile("shard", arrow_file(schema, pa.RecordBatch.from_pylist([], schema), metadata))
    assert peak_bytes(lambda: read_description(file), "lists over 65,536") < 4 * len(text)


@pytest.mark.parametrize("name", ["manifest.json", "index.arrow", "target/config.json"])
def test_a_file_past_its_limit_is_not_read(cache, name):
    def claim(manifest):
        for entry in manifest["files"]:
            entry["bytes"] = 1 << 36 if entry["path"] == name else entry["bytes"]

    reseal(cache / "manifest.json", claim)
    os.truncate(cache / name, 1 << 36)  # Sparse, as in an archive of a few kilobytes.
    assert peak_bytes(lambda: speccache.Dataset(cache).target_config, "the limit is") < 1 << 24


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m["shards"].append(m["shards"][0]), "lists a file twice"),
        (lambda m: m["shards"][0].update(plan="0" * 32), "does not list the plan"),
        (lambda m: m["shards"][0].update(path="runs/repair/x"), "no file of a cache"),
        (lambda m: m["files"][0].update(path="a/../../outside"), "breaks the format"),
    ],
)
def test_a_manifest_cannot_list_what_it_likes(cache, edit, words):
    reseal(cache / "manifest.json", edit)
    with pytest.raises(DamagedCacheError, match=words):
        speccache.Dataset(cache)


@pytest.mark.parametrize("name", [SHARDS[0], "shards", "target", "manifest.json"])
def test_a_link_out_of_the_cache_is_followed_only_when_allowed(cache, tmp_path, monkeypatch, name):
    (tmp_path / "outside").mkdir()
    (cache / name).rename(tmp_path / "outside/moved")
    (cache / name).symlink_to(tmp_path / "outside/moved")
    before = files_of(tmp_path, runs=True)
    with pytest.raises(StorageError, match=r"outside the cache.*SPECCACHE_LINK_FOLDERS"):
        speccache.Dataset(cache)[0]
    for command in ("validate", "repair"):
        assert "outside the cache" in run(command, cache, code=2).stderr
    assert files_of(tmp_path, runs=True) == before
    monkeypatch.setenv("SPECCACHE_LINK_FOLDERS", f"/nowhere:{tmp_path}/outside")
    assert speccache.validate(cache).valid


@pytest.mark.parametrize("name", ["runs", "runs/staging", "runs/repair", "runs/damaged"])
def test_no_link_makes_a_repair_write_outside(cache, tmp_path, name):
    damage_state(cache, 0)
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/precious").write_text("kept")
    shutil.rmtree(cache / name, ignore_errors=True)
    (cache / name).symlink_to(tmp_path / "outside")
    assert "outside the cache" in run("repair", cache, code=2).stderr
    assert files_of(tmp_path / "outside", runs=True) == {"precious": b"kept"}


@pytest.mark.parametrize("shared", [False, True])
def test_a_hub_download_is_a_folder_of_links_into_its_blobs(cache, tmp_path, shared):
    repository = tmp_path / "hub/datasets--someone--caches"
    snapshot = repository / "snapshots/0123abc/small"
    for number, (name, data) in enumerate(files_of(cache).items()):
        blob = repository / f"blobs/{number}"
        write_files(tmp_path / "hub/blobs/ab" if shared else blob.parent, {blob.name: data})
        for link, target in [(blob, tmp_path / f"hub/blobs/ab/{number}")] * shared + [
            (snapshot / name, blob)
        ]:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(target, link.parent))
    (tmp_path / "shortcut").symlink_to(snapshot)
    assert speccache.validate(tmp_path / "shortcut").valid
    # An archive can imitate that layout, with a blob that leads on.
    (repository / "blobs/0").unlink()
    (repository / "blobs/0").symlink_to(cache / "index.arrow")
    with pytest.raises(StorageError, match="outside the cache"):
        speccache.Dataset(snapshot)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.name)])
def test_what_is_no_file_blocks_nothing_and_is_repaired(cache, make):
    original = files_of(cache)
    (cache / SHARDS[1]).unlink()
    make(cache / SHARDS[1])
    make(cache / "runs/speccache-0.json")
    with pytest.raises(DamagedCacheError, match="not a regular file"):
        speccache.Dataset(cache)[2]
    speccache.repair(cache)
    assert files_of(cache) == original


def test_a_small_shard_cannot_claim_a_sample_of_gigabytes(tmp_path):
    forgery = Forgery(sound_cache("raw"))
    forgery.index[0]["length"] = 1 << 24
    folder = write_files(tmp_path, forgery.sealed())
    assert peak_bytes(lambda: speccache.Dataset(folder), "a sample claims 1,") < 1 << 24


def test_countless_faults_in_a_manifest_cost_no_more_than_one(cache):
    reseal(cache / "manifest.json", lambda manifest: manifest.update(shards=[{}] * 30_000))
    assert peak_bytes(lambda: speccache.Dataset(cache), "shards.0.path") < 1 << 24


def test_a_tokenizer_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("speccache.reading.attachments.MAX_DOCUMENT_BYTES", 1 << 20)
    forgery = Forgery(sound_cache("raw"))
    forgery.files["target/tokenizer.json.gz"] = gzip.compress(b" " * (1 << 25), 1)
    folder = write_files(tmp_path, forgery.sealed())
    assert peak_bytes(lambda: speccache.Dataset(folder).tokenizer_json, "unpacks to") < 1 << 23
