"""Whatever a command leaves behind has the mode that the umask gives, so others can read it."""

import os
import stat

import pytest

from tests.support.commands import run

UMASK = 0o007  # Neither 0600 nor 0644 passes for it.


@pytest.fixture
def assert_follows_umask(tmp_path):
    def check():
        modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
        assert len(modes) > 3
        assert modes == {p: (0o777 if p.is_dir() else 0o666) & ~UMASK for p in modes}

    before = os.umask(UMASK)
    yield check
    os.umask(before)


def test_a_draft(space, algorithm, tmp_path, assert_follows_umask):
    space.train(algorithm, tmp_path / "draft", max_steps=0)
    assert (tmp_path / "draft/model.safetensors").exists()
    assert_follows_umask()


def test_caches_exports_and_pages(space, tmp_path, monkeypatch, assert_follows_umask):
    monkeypatch.chdir(tmp_path)
    inputs = ("--model", space.target, "--data", space.data, "--limit", 2)
    run("capture", *inputs, "--dtype", "bf16", "--fields", "aux,last,prenorm", "--out", "a")
    run("copy", "a", "copied", "--card")
    run("convert", "a", "b", "--shard-tokens", 1)
    run("merge", "a", "b", "--out", "merged", "--allow", "duplicates", "--copy")
    (tmp_path / "a/index.arrow").write_bytes(b"damaged")
    run("repair", "a", "--salvage", "salvaged")
    run("repair", "a")
    run("inspect", "a", "--html", "page.html")
    for name in ("deepspec", "speculators"):
        run("convert", "a", name, "--to", name)
    assert_follows_umask()
