"""Caches at URLs that need no server."""

import itertools
import pickle
import shutil
import traceback
from pathlib import Path

import pytest

import speccache
from speccache import DamagedCacheError, Dataset, Loader, StorageError, UsageError
from tests.support import caches
from tests.support.batches import assert_same_batch
from tests.support.caches import files_of, make_head, make_prompts, write_cache, write_until
from tests.support.commands import run, run_python

URL = "faulty://bucket/cache"
PROMPTS = make_prompts([5, 1024, 3, 17, 300])
OPTIONS = {
    "fields": caches.hidden(layers=(0, 2, 3), width=64) + caches.topk(),
    "head": make_head(width=64),
    "shard_tokens": 20,
}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    write_cache(folder, PROMPTS, **OPTIONS)
    return folder


@pytest.fixture
def uploaded(remote, local):
    for name, data in files_of(local).items():
        remote().pipe_file(f"{URL}/{name}", data)
    return URL


def published(remote):
    files = {key.removeprefix("/bucket/cache/"): f.getvalue() for key, f in remote.store.items()}
    return {name: data for name, data in files.items() if not name.startswith("runs/")}


def test_a_resumed_capture_has_the_bytes_of_a_local_one(remote, local):
    write_until(URL, PROMPTS, "s3", **OPTIONS)
    assert speccache.inspect(URL)["progress"]["missing_shards"] == [2, 3]
    with pytest.raises(speccache.IdentityError):
        write_cache(URL, PROMPTS[1:], **OPTIONS)
    assert write_cache(URL, PROMPTS, **OPTIONS) == ["s2", "s3", "s4"]
    assert published(remote) == files_of(local)
    assert not [key for key in remote.store if key.endswith(".tmp")]


def test_a_foreign_folder_is_left_alone(remote):
    remote().pipe_file(f"{URL}/notes.txt", b"mine")
    with pytest.raises(speccache.PreflightError, match=r"notes\.txt"):
        write_cache(URL, PROMPTS)
    assert list(remote.store) == ["/bucket/cache/notes.txt"]


@pytest.mark.parametrize("kind", ["faulty", "zip"])
def test_every_reader_finds_what_it_finds_locally(uploaded, local, tmp_path, kind):
    url = uploaded
    if kind == "zip":
        archive = shutil.make_archive(tmp_path / "packed", "zip", local.parent, local.name)
        url = f"zip://{local.name}::{archive}"
    dataset, reference = pickle.loads(pickle.dumps(Dataset(url))), Dataset(local)
    for batch, expected in zip(Loader(dataset, 2), Loader(reference, 2), strict=True):
        assert_same_batch(batch, expected)
    assert_same_batch(dataset.read(1, 250, 600), reference.read(1, 250, 600))
    assert_same_batch(dataset.head.tensors(), reference.head.tensors())
    assert speccache.inspect(url) == speccache.inspect(local) | {"path": url}
    assert speccache.validate(url) == speccache.validate(local)
    assert speccache.diff(url, local).same


def test_a_selection_takes_few_requests_and_about_its_share(uploaded, on_request):
    whole, part, sizes = Dataset(URL, "aux,last"), Dataset(URL, "aux", [2]), []
    on_request(lambda operation, path, size=0: sizes.append(size))
    whole[1]
    total = sum(sizes)
    assert len(sizes) == 2
    sizes.clear()
    part.read(1, 256, 768)
    assert sum(sizes) / total == pytest.approx(1 / 8, rel=0.15)


def test_passing_faults_change_nothing(remote, local, on_request):
    counts = {operation: itertools.count(1) for operation in ("read", "info", "written")}

    def fail_now_and_then(operation, path, size=0):
        # A connection begins with such a look-up, and its first request is not retried.
        if operation == "info" and "shards/" not in path:
            return
        number = next(counts[operation])
        if number % {"read": 9, "info": 5, "written": 7}[operation] == 0:
            if operation == "read" and number % 2:
                return 1
            raise TimeoutError

    on_request(fail_now_and_then)
    write_cache(URL, PROMPTS, **OPTIONS)
    assert published(remote) == files_of(local)
    for sample, expected in zip(Dataset(URL), Dataset(local), strict=True):
        assert_same_batch(sample, expected)
    assert next(counts["read"]) > 18 and next(counts["info"]) > 5 and next(counts["written"]) > 7


@pytest.mark.parametrize("error", [TimeoutError, PermissionError])
def test_a_lasting_fault_is_no_damage_and_quotes_no_secret(
    uploaded, on_request, monkeypatch, error
):
    monkeypatch.setenv("SPECCACHE_RETRY_SECONDS", "0.05")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-in-env")
    monkeypatch.setattr("fsspec.config.conf", {"s3": {"secret": "hunter2-in-config"}})

    def fail(operation, path, size=0):
        if operation == "read" and "shards/" in path:
            raise error("hunter2-in-env hunter2-in-config x://me:hunter2@host/a?sig=hunter2 end")

    on_request(fail)
    shown = run("validate", URL, code=2).output
    assert "Could not read shards/000000.arrow" in shown and "*** ***" in shown
    with pytest.raises(StorageError) as caught:
        Dataset(URL)[0]
    assert "hunter2" not in shown + "".join(traceback.format_exception(caught.value))


def test_a_flipped_bit_is_found(uploaded, remote, tmp_path):
    key = f"{URL}/shards/000001.arrow"
    sound = remote().cat_file(key)
    remote().pipe_file(key, sound[:50_000] + bytes([sound[50_000] ^ 1]) + sound[50_001:])
    dataset = Dataset(URL, local_cache=tmp_path, local_cache_bytes=1e7)
    with pytest.raises(DamagedCacheError, match=r"sample 1 .* fails its checksum"):
        dataset[1]
    assert [problem.sample for problem in speccache.validate(URL).problems] == [1]
    remote().pipe_file(key, sound)
    assert len(dataset[1]["input_ids"]) == 1024


@pytest.mark.parametrize(
    "url",
    [
        "faulty://me:hunter2@bucket/cache",
        "faulty://me:hunter2/with+slash@bucket/cache",
        "faulty://bucket/cache?sig=hunter2",
        "zip://cache::faulty://me:hunter2@bucket/a.zip",
    ],
)
def test_credentials_in_a_url_are_refused_unshown(remote, url):
    for command in (
        ["validate", url],
        ["inspect", url, "--json"],
        ["capture", "--model", "m", "--data", "d", "--out", url],
        ["capture", "--model", "m", "--data", url, "--out", "o"],
    ):
        shown = run(*command, code=2).output
        assert "holds credentials" in shown and "hunter2" not in shown


@pytest.mark.parametrize(
    ("location", "options", "words"),
    [
        (Path("s3://bucket/cache"), {}, "lost a slash"),
        (f"simplecache::{URL}", {}, "stale"),
        (URL, {"mmap": True}, "cannot be mapped"),
        (URL, {"local_cache": "folder"}, "Give both"),
        (URL, {"local_cache": __file__, "local_cache_bytes": 1e6}, "writable folder"),
        ("cache", {"local_cache": "folder", "local_cache_bytes": 1e6}, "read from a URL"),
    ],
)
def test_what_cannot_work_is_refused(remote, location, options, words):
    with pytest.raises(UsageError, match=words):
        Dataset(location, **options)


def test_a_local_path_loads_no_fsspec_and_a_url_no_torch(local, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", local.parent, local.name)
    run_python(
        "-c",
        f"import sys, speccache; assert speccache.validate({str(local)!r}).valid\n"
        "assert 'fsspec' not in sys.modules\n"
        f"assert speccache.validate('zip://{local.name}::{archive}').valid\n"
        "assert 'torch' not in sys.modules",
    )
