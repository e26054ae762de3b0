"""Against a real S3 server. `make test-s3` runs these."""

import os
import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs
from botocore.exceptions import ClientError
from torch.utils.data import DataLoader

import speccache
from speccache import Dataset, Loader, StorageError
from speccache.storage import open_store
from tests.following.processes import SMOL, assert_a_window_trains_the_same_draft
from tests.storage.seaweedfs import ACCESS_KEY, BUCKET, SECRET_KEY, SeaweedFS
from tests.storage.writer_process import write
from tests.support.batches import assert_same_batch
from tests.support.caches import files_of, hidden, make_prompts, make_values, write_cache
from tests.support.commands import finish, python, run, run_json, run_python
from tests.support.models import conversations, save_model, save_rows

pytestmark = pytest.mark.s3
WRITER = ("-m", "tests.storage.writer_process")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("SPECCACHE_TEST_WEED") or pytest.skip("run `make test-s3`")
    folder = tmp_path_factory.mktemp("seaweedfs")
    with pytest.MonkeyPatch.context() as patch:
        # No profile, endpoint or role of the user's may take part.
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "FSSPEC_CONFIG_DIR"):
            patch.setenv(name, str(folder / "absent"))
        patch.setattr("fsspec.config.conf", {})
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = SeaweedFS(program, folder)
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        # So that our own retries are what is tested.
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        server.start()
        try:
            server.await_writes()
            yield server
        finally:
            server.kill()
            # fsspec would keep this endpoint for another module's server.
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def url(server):
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture(scope="module")
def small(server, tmp_path_factory):
    """The same cache on a disk and on the server."""
    folder, url = tmp_path_factory.mktemp("small"), f"s3://{BUCKET}/small"
    write(folder, "small")
    write(url, "small")
    return folder, url


def published(server, url):
    return {name: data for name, data in server.files_of(url).items() if name[:5] != "runs/"}


def test_the_commands_work_and_show_no_credential(server, url, tmp_path):
    model, data = (
        save_model(tmp_path / "model"),
        save_rows(tmp_path / "rows.jsonl", conversations(5)),
    )
    capture = ["capture", "--model", model, "--data", data, "--shard-tokens", 60, "--out"]
    shown = run(*capture, url, "--dry-run").output
    assert server.files_of(url) == {}
    shown += run(*capture, url).output
    run(*capture, tmp_path / "local")
    assert published(server, url) == files_of(tmp_path / "local")
    for command in (["validate"], ["inspect"], ["inspect", "--sample", 1], ["diff", url]):
        shown += run(*command, url).output
    assert run_json("inspect", url) | {"path": 0} == run_json("inspect", tmp_path / "local") | {
        "path": 0
    }
    everything = shown.encode() + b"".join(server.files_of(url).values())
    assert SECRET_KEY.encode() not in everything and ACCESS_KEY.encode() not in everything


def test_two_ranks_write_the_bytes_of_one(server, url, small):
    with (
        python(*WRITER, url, "small", RANK=1, WORLD_SIZE=2) as second,
        python(*WRITER, url, "small", RANK=0, WORLD_SIZE=2) as first,
    ):
        shares = [finish(process)[0].split() for process in (first, second)]
    assert all(shares) and sorted(shares[0] + shares[1]) == [f"s{n}" for n in range(8)]
    assert published(server, url) == files_of(small[0])


def test_several_shards_are_uploaded_at_once(server, url, tmp_path, monkeypatch):
    # Three shards of 34 MB, so each goes in parts. No upload begins until all three are staged.
    prompts, fields = make_prompts([1400] * 3), hidden(width=4000)
    barrier, client = threading.Barrier(3), s3fs.S3FileSystem(use_listings_cache=False)
    put_file, together = client.put_file, []

    def put_together(source, key, **options):
        if "/shards/" in key and key not in together:
            together.append(key)
            barrier.wait(60)
        return put_file(source, key, **options)

    monkeypatch.setattr(client, "put_file", put_together)
    for location in (url, tmp_path):
        write_cache(location, prompts, fields, shard_tokens=1400)
    assert len(together) == 3 and not barrier.broken
    assert published(server, url) == files_of(tmp_path)


def test_a_killed_upload_shows_nothing_and_the_resume_clears_it_away(server, url, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    run_python(*WRITER, url, "killed", code=-signal.SIGKILL, TMPDIR=scratch)
    assert [name for name in published(server, url) if "shards" in name] == ["shards/000000.arrow"]
    assert server.unfinished_uploads() and list(scratch.glob("speccache-*"))
    with pytest.raises(speccache.IncompleteCacheError, match="1 of 2 shards"):
        Dataset(url)
    neighbour = url.removeprefix(f"s3://{BUCKET}/") + "-other/shards/000001.arrow"
    server.client.call_s3("create_multipart_upload", Bucket=BUCKET, Key=neighbour)
    assert run_python(*WRITER, url, "large", TMPDIR=scratch)[0].split() == ["s1"]
    assert server.unfinished_uploads() == [neighbour] and not list(scratch.glob("speccache-*"))
    write(tmp_path / "local", "large")
    assert published(server, url) == files_of(tmp_path / "local")
    assert_same_batch(Dataset(url)[1], Dataset(tmp_path / "local")[1])
    assert speccache.validate(url).valid


@pytest.mark.parametrize("size", [0, 1000, 33 << 20])
def test_the_server_lets_one_of_racing_writers_publish(server, url, size, monkeypatch):
    # All find the name free before any of them uploads.
    barrier, arrived = threading.Barrier(3), []
    store = open_store(url)
    client = s3fs.S3FileSystem(use_listings_cache=False)
    put_file = client.put_file

    def put_together(*arguments, **options):
        if len(arrived) < 3:
            arrived.append(True)
            barrier.wait(60)
        return put_file(*arguments, **options)

    monkeypatch.setattr(client, "put_file", put_together)
    with ThreadPoolExecutor(3) as pool:
        won = list(pool.map(lambda n: store.publish("file", bytes([n]) * size), range(3)))
    assert len(arrived) == 3 and won.count(True) == 1
    assert server.files_of(url) == {"file": bytes([won.index(True)]) * size}


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_racing_jobs_leave_one_sound_cache(server, url, tmp_path, seeds):
    with (
        python(*WRITER, url, "small", seeds[0]) as first,
        python(*WRITER, url, "small", seeds[1]) as second,
    ):
        refused = [finish(process)[0].strip() == "refused" for process in (first, second)]
    assert sum(refused) == len(set(seeds)) - 1
    write(tmp_path, "small", seeds[refused.index(False)])
    listed = {name: data for name, data in published(server, url).items() if "prepared" not in name}
    assert listed == files_of(tmp_path)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_after_their_parent_has(small, tmp_path, start):
    folder, url = small
    dataset = Dataset(url, local_cache=tmp_path, local_cache_bytes=1e6)
    assert_same_batch(dataset[0], Dataset(folder)[0])
    workers = DataLoader(dataset, None, num_workers=2, multiprocessing_context=start, timeout=120)
    for sample, expected in zip(workers, Dataset(folder), strict=True):
        assert_same_batch(sample, expected)
    assert len(list(tmp_path.glob("*/??/*"))) >= len(dataset)


def test_a_capture_and_a_loader_outlast_a_restart(server, url, tmp_path):
    restarts = []

    def restart():
        server.kill()
        restarts.append(threading.Timer(1, server.start))
        restarts[-1].start()

    def values(fields, prompt):
        if prompt.id == "s5":
            restart()
        return make_values(fields, prompt)

    prompts = make_prompts([200] * 10)
    write_cache(tmp_path, prompts, shard_tokens=400)
    try:
        write_cache(url, prompts, values=values, shard_tokens=400)
        assert published(server, url) == files_of(tmp_path)
        loaders = [Loader(Dataset(location), 1, prefetch=1) for location in (url, tmp_path)]
        for step, (batch, expected) in enumerate(zip(*loaders, strict=True)):
            assert_same_batch(batch, expected)
            if step == 2:
                restart()
    finally:
        for timer in restarts:
            timer.join()
        server.await_writes()
    assert len(restarts) == 2


def test_an_outage_is_no_damage_and_the_local_cache_serves_through_it(
    server, small, tmp_path, monkeypatch
):
    folder, url = small
    monkeypatch.setenv("SPECCACHE_RETRY_SECONDS", "0.2")
    dataset = Dataset(url, local_cache=tmp_path, local_cache_bytes=1e6)
    dataset[1]
    server.kill()
    try:
        assert_same_batch(dataset[1], Dataset(folder)[1])
        with pytest.raises(StorageError, match="once the server is back"):
            dataset[2]
        assert "Check the URL, the endpoint" in run("validate", url, code=2).output
    finally:
        server.start()
        server.await_writes()


def test_a_truncated_or_missing_shard_is_damage(server, url):
    write(url, "small")
    dataset, root = Dataset(url), url.removeprefix("s3://")
    server.client.pipe_file(f"{root}/shards/000001.arrow", b"short")
    server.client.rm_file(f"{root}/shards/000000.arrow")
    for sample, words in ((0, "is missing"), (1, "is truncated")):
        with pytest.raises(speccache.DamagedCacheError, match=words):
            dataset[sample]
    faulty = {problem.file for problem in speccache.validate(url).problems}
    assert faulty == {"shards/000000.arrow", "shards/000001.arrow"}


def test_wrong_credentials_are_named_and_not_shown(small):
    wrong = "not-the-secret-key"
    _, error = run_python(
        "-m", "speccache", "inspect", small[1], code=2, AWS_SECRET_ACCESS_KEY=wrong
    )
    assert "Check the credentials" in error and "Traceback" not in error and wrong not in error


def answer_with(monkeypatch, errors):
    """Give S3's errors by operation, as s3fs hands them on. A list's are given once each."""
    call = s3fs.S3FileSystem._call_s3

    async def answer(client, method, *arguments, **options):
        code = errors.get(method)
        if code := code.pop() if isinstance(code, list) and code else code:
            if method == "delete_objects":
                return {"Errors": [{"Code": code}]}
            raise s3fs.errors.translate_boto_error(ClientError({"Error": {"Code": code}}, method))
        return await call(client, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", answer)


def test_a_move_that_may_not_delete_says_so(url, monkeypatch):
    store = open_store(url)
    store.publish("damaged", b"bytes")
    answer_with(monkeypatch, dict.fromkeys(["delete_object", "delete_objects"], "AccessDenied"))
    with pytest.raises(StorageError, match=r"Could not remove damaged.*credentials"):
        store.move("damaged", "runs/aside")


def test_a_broken_upload_is_repeated_and_a_lack_of_conditional_writes_is_named(url, monkeypatch):
    store = open_store(url)
    assert not store.exists("file")
    answer_with(monkeypatch, {"put_object": ["IncompleteBody", "ConditionalRequestConflict"]})
    assert store.publish("file", b"bytes") and store.read("file") == b"bytes"
    answer_with(monkeypatch, {"put_object": "NotImplemented"})
    with pytest.raises(StorageError, match="conditional writes"):
        store.publish("other", b"bytes")


def test_a_file_of_any_size_fits_the_limit_on_parts(server, url, monkeypatch):
    monkeypatch.setattr("speccache.storage.remote._S3_MAX_PARTS", 2)
    open_store(url).publish("file", bytes(40 << 20))
    assert server.client.info(f"{url}/file")["ETag"].strip('"').endswith("-2")


def test_a_copy_goes_up_across_and_down_and_resumes_after_a_kill(server, url, tmp_path):
    write(tmp_path / "cache", "large")
    files = files_of(tmp_path / "cache", runs=True)
    killed = "from tests.storage.writer_process import *; die_after_the_first_part(); "
    killed += "speccache.copy(*sys.argv[1:], workers=1)"
    run_python("-c", killed, tmp_path / "cache", url, code=-signal.SIGKILL)
    unfinished = f"{url.rpartition('/')[2]}/shards/000001.arrow"
    assert unfinished in server.unfinished_uploads()
    assert speccache.copy(tmp_path / "cache", url).kept_files == 2  # The plan and the first shard.
    assert server.files_of(url) == files
    assert unfinished not in server.unfinished_uploads()
    speccache.copy(url, f"{url}-second")
    speccache.copy(f"{url}-second", tmp_path / "back")
    assert files_of(tmp_path / "back", runs=True) == files
    write(tmp_path / "other", "small")
    with pytest.raises(speccache.PreflightError, match="another cache"):
        speccache.copy(tmp_path / "other", url)


def test_a_draft_trains_through_a_window_on_the_server(url, tmp_path):
    data = save_rows(tmp_path / "rows.jsonl", conversations(24))
    settings = {"model": SMOL, "data": data, "layers": "1,14,27", "dtype": "fp32"}
    assert_a_window_trains_the_same_draft(tmp_path, url, **settings)
