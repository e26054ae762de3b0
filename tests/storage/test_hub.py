"""hf:// with the real huggingface_hub client, against a stand-in for the Hub on loopback."""

import itertools
import pickle
import re
import shlex
import shutil
import signal
import types

import pytest
import torch
from huggingface_hub import close_session, constants
from torch.utils.data import DataLoader

import speccache
from speccache import Dataset, PreflightError, StorageError
from tests.storage.hub_server import TOKEN, Hub, Refusal, Repository
from tests.support.caches import files_of, hidden, make_head, make_prompts, make_values, write_cache
from tests.support.commands import finish, python, run, run_json

# The client's own use of httpx.
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")
NAME = "owner/name"
URL = f"hf://datasets/{NAME}"
PROMPTS = make_prompts([3, 300, 5, 9, 2, 7, 4, 6, 8, 3])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub().serving() as hub:
        # The environment is for other processes. This one has read it already.
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setenv(name, "1")
            monkeypatch.setattr(constants, name, True)
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setattr("speccache.storage.connection._MAX_PAUSE_SECONDS", 0.001)
        yield hub
        close_session()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    write_cache(folder, PROMPTS, head=make_head(), shard_tokens=1)
    return folder


@pytest.fixture
def repository(hub):
    return hub.repositories.setdefault(NAME, Repository(private=False))


@pytest.fixture
def shared(repository, cache):
    """The cache, put there without speccache."""
    repository.add(files_of(cache))
    return repository


def uploaded(hub, revision="main"):
    files = hub.repositories[NAME].files(revision)
    return {path: data for path, data in files.items() if not path.startswith(".git")}


def fail(route, refusal, *, times=(1,)):
    count = itertools.count(1)

    def hook(asked):
        if asked == route and next(count) in times:
            raise refusal

    return hook


def assert_holds_the_prompts(samples):
    for sample, prompt in zip(samples, PROMPTS, strict=True):
        assert sample["input_ids"].tolist() == prompt.input_ids.tolist()
        assert torch.equal(sample["aux_hidden"], make_values(hidden(), prompt)["aux_hidden"])


def test_a_cache_goes_up_in_few_commits_and_comes_back(hub, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("speccache.copying.run._COMMIT_FILES", 5)
    report = run_json("copy", cache, URL, "--card")
    repository, files = hub.repositories[NAME], files_of(cache, runs=True)
    assert repository.private and report["address"] == f"{URL}@{repository.sha('main')}"
    card = uploaded(hub)["README.md"]
    assert f"Dataset('{URL}')" in card.decode()
    assert uploaded(hub) == files | {"README.md": card}
    added = [
        sorted(new.keys() - old) for old, new in itertools.pairwise(repository.commits.values())
    ]
    # The plan, the card, ten shards with the weights and a run's record, the index, the manifest.
    assert list(map(len, added)) == [1, 1, 5, 5, 2, 3, 1]
    assert (added[0], added[-1]) == (["plan.json"], ["manifest.json"])

    assert run_json("copy", cache, URL, "--card")["copied_files"] == 0
    assert len(repository.commits) == 8
    speccache.copy(URL, tmp_path / "back")
    assert files_of(tmp_path / "back", runs=True) == uploaded(hub)


def test_a_folder_of_a_branch_is_copied_to_another_folder(hub, repository, cache):
    repository.add({"notes.txt": b"mine"}, "v/1")
    speccache.copy(cache, f"{URL}@v%2F1/a/b/")
    done = speccache.copy(f"{URL}@v%2F1/a/b", f"{URL}/c")
    assert uploaded(hub) == {f"c/{path}": data for path, data in files_of(cache, runs=True).items()}
    assert_holds_the_prompts(Dataset(done.address))
    with pytest.raises(StorageError, match="create that branch"):
        speccache.copy(cache, f"{URL}@absent")
    with pytest.raises(speccache.UsageError, match="lies in"):
        speccache.copy(f"{URL}/c", f"{URL}/c/inner")


def test_reading_in_place_resolves_each_file_once(hub, shared, tmp_path):
    dataset = Dataset(URL)
    assert_holds_the_prompts(dataset)
    assert torch.equal(dataset.head.embedding, make_head().embedding)
    hub.requests.clear()
    assert sum(len(batch["input_ids"]) for batch in speccache.Loader(dataset, batch_size=2)) == 10
    assert set(hub.requests) == {"get"}
    hub.signature = "second"
    assert_holds_the_prompts(dataset)

    kept = Dataset(URL, local_cache=tmp_path / "kept", local_cache_bytes=1e7)
    assert_holds_the_prompts(kept)
    hub.requests.clear()
    assert_holds_the_prompts(kept)
    assert not hub.requests
    assert speccache.validate(URL, meaning=False).valid
    assert speccache.inspect(URL)["samples"] == 10


def test_other_commands_read_from_the_hub(shared, cache, tmp_path):
    run("convert", URL, tmp_path / "converted", "--shard-tokens", 100)
    assert_holds_the_prompts(Dataset(tmp_path / "converted"))
    assert run_json("diff", URL, cache)["same"]
    run("merge", URL, tmp_path / "converted", "--out", tmp_path / "both", "--allow", "duplicates")
    assert_holds_the_prompts(list(Dataset(tmp_path / "both"))[:10])


def test_a_reader_and_its_workers_stay_at_their_commit(hub, shared, tmp_path):
    dataset, first = Dataset(URL), shared.sha("main")
    write_cache(tmp_path / "other", make_prompts([4] * 10, seed=1), shard_tokens=1)
    shared.add(files_of(tmp_path / "other"))
    assert_holds_the_prompts(pickle.loads(pickle.dumps(dataset)))
    assert_holds_the_prompts(
        DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
    )
    assert_holds_the_prompts(Dataset(f"{URL}@{first}"))
    assert Dataset(URL).lengths.tolist() == [4] * 10
    del shared.commits[first]
    with pytest.raises(StorageError, match="squashed"):
        dataset[0]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: None, "is missing"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:5000] + bytes(100) + data[5100:], "checksum"),
    ],
)
def test_damage_on_the_hub_is_found(shared, tmp_path, edit, cause):
    shared.add({"shards/000001.arrow": edit(shared.files()["shards/000001.arrow"])})
    with pytest.raises(speccache.DamagedCacheError, match=cause):
        Dataset(URL)[1]
    assert cause in run("copy", URL, tmp_path / "copy", code=1).stderr
    assert not (tmp_path / "copy/manifest.json").exists()


def test_a_missing_token_or_repository_is_named(hub, shared, cache, monkeypatch):
    with pytest.raises(speccache.UsageError, match="OWNER/NAME"):
        Dataset("hf://datasets/name")
    with pytest.raises(speccache.NotACacheError, match="does not exist"):
        Dataset(f"{URL}/folder")
    monkeypatch.setenv("HF_TOKEN", "hf_of_another_user")
    assert_holds_the_prompts(Dataset(URL))
    with pytest.raises(StorageError, match="the token's permissions"):
        speccache.copy(cache, f"{URL}/folder")
    assert hub.requests["preupload"] == 1
    shared.private = True
    with pytest.raises(speccache.NotACacheError, match=r"is private.*HF_TOKEN"):
        Dataset(URL)


@pytest.mark.parametrize("route", ["info", "resolve", "commit"])
def test_a_rate_limit_is_waited_out(hub, cache, monkeypatch, route):
    waits = []
    clock = types.SimpleNamespace(sleep=waits.append)
    monkeypatch.setattr("speccache.storage.hub_connection.time", clock)
    monkeypatch.setenv("SPECCACHE_RETRY_SECONDS", "0")
    hub.before = fail(route, Refusal(429, RateLimit='"api";r=0;t=250'))
    speccache.copy(cache, URL)
    assert waits == [251] and uploaded(hub) == files_of(cache, runs=True)

    hub.before = fail("info", Refusal(429, **{"Retry-After": "3599"}), times=range(99))
    with pytest.raises(StorageError, match="429"):
        Dataset(URL)
    assert waits == [251, 3600, 3600]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("route", ["info", "create", "commit", "get"])
def test_a_failed_request_or_a_lost_reply_is_retried(hub, cache, when, route):
    setattr(hub, when, fail(route, Refusal(504), times=(1, 3)))
    speccache.copy(cache, URL)
    assert uploaded(hub) == files_of(cache, runs=True)
    assert len(hub.repositories[NAME].commits) == 5
    assert_holds_the_prompts(Dataset(URL))


@pytest.mark.parametrize("path", ["LICENSE", "plan.json", "shards/000003.arrow", "manifest.json"])
def test_a_commit_that_comes_between_is_never_overwritten(hub, repository, cache, path):
    commit = {"LICENSE": 1, "plan.json": 1, "shards/000003.arrow": 2, "manifest.json": 4}[path]

    def intrude(route):
        if route == "commit" and hub.requests[route] == commit:
            repository.add({path: b"theirs"})

    hub.before = intrude
    run("copy", cache, URL, code=0 if path == "LICENSE" else 1)
    assert uploaded(hub)[path] == b"theirs"
    assert ("manifest.json" in uploaded(hub)) == (path in ("LICENSE", "manifest.json"))


def test_a_file_that_the_client_leaves_out_is_an_error(hub, repository, cache):
    repository.add({".gitignore": b"*.safetensors"})
    with pytest.raises(StorageError, match=r"did not take target/weights.*\.gitignore"):
        speccache.copy(cache, URL)
    assert "manifest.json" not in uploaded(hub)
    repository.add({".gitignore": None})
    assert speccache.copy(cache, URL).copied_files == 4


def test_a_refused_upload_gives_the_hubs_reason(hub, cache):
    hub.before = fail("put", Refusal(403, "over the storage limit"))
    with pytest.raises(StorageError, match=r"over the storage limit.*quota") as refusal:
        speccache.copy(cache, URL)
    assert f"={hub.signature}" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_readme_arrives_as_utf8(hub, cache, tmp_path, encoding):
    source = shutil.copytree(cache, tmp_path / "source")
    (source / "README.md").write_bytes("Café\r\n".encode("cp1252"))
    with pytest.raises(speccache.UsageError, match=r"README\.md is not UTF-8"):
        speccache.copy(source, URL)
    (source / "README.md").write_bytes("Café\r\n".encode(encoding))
    speccache.copy(source, URL)
    assert uploaded(hub)["README.md"] == "Café\n".encode()


def test_the_limits_are_checked_first_and_the_remedy_works(hub, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("speccache.storage.hub._MAX_FOLDER_FILES", 9)
    monkeypatch.setattr("speccache.copying.run._ADVISED_SHARDS", 4)
    with pytest.raises(PreflightError, match="shards/ has 10 files") as refusal:
        speccache.copy(cache, URL)
    run(*shlex.split(re.search("`speccache (.*)`", str(refusal.value))[1]))
    with monkeypatch.context() as patch, pytest.raises(PreflightError, match=r"allows 5\.0 kB"):
        patch.setattr("speccache.storage.hub._MAX_FILE_BYTES", 5000)
        speccache.copy("NEW", URL)
    assert not hub.repositories
    assert_holds_the_prompts(Dataset(speccache.copy("NEW", URL).address))


def test_a_killed_copy_resumes_and_sends_nothing_twice(hub, cache):
    with python("-m", "speccache", "copy", cache, URL, "--workers", 1) as process:
        hub.after = lambda route: hub.requests["put"] == 5 and process.kill()
        finish(process, -signal.SIGKILL)
    with pytest.raises(speccache.IncompleteCacheError, match="`copy`"):
        Dataset(URL)
    speccache.copy(cache, URL)
    assert uploaded(hub) == files_of(cache, runs=True)
    assert hub.requests["put"] == 12  # Ten shards, the weights and the index.
