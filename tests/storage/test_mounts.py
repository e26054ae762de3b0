"""File systems that lack something, and containers that share one."""

import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import speccache
from speccache.storage import open_store
from tests.support.caches import Crash, files_of, make_prompts, write_cache

PROMPTS = make_prompts([4] * 3)
NEW_PIDS = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]


def never(fields, prompt):
    raise Crash


def test_a_mount_without_links_or_renames_is_refused_before_any_forward(tmp_path, monkeypatch):
    write_cache(tmp_path / "a", PROMPTS)
    write_cache(tmp_path / "b", make_prompts([5]))

    def refuse(*arguments, **options):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name in ("link", "rename", "replace"):
        monkeypatch.setattr(os, name, refuse)
    with pytest.raises(speccache.StorageError, match=r"does not rename files.*s3://"):
        write_cache(tmp_path / "cache", PROMPTS, values=never)
    assert not (tmp_path / "cache").exists()
    with pytest.raises(speccache.StorageError, match=r"does not rename files.*s3://"):
        speccache.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_dry_run_knows_mountpoint_for_s3(tmp_path, monkeypatch, is_ours):
    device = tmp_path.stat().st_dev
    (mounts := tmp_path / "mountinfo").write_text(
        f"61 29 {os.major(device)}:{os.minor(device) + (not is_ours)} / /mnt/my\\040bucket "
        "rw,nosuid,nodev,noatime shared:33 - fuse mountpoint-s3 rw,user_id=0,group_id=0\n"
    )
    monkeypatch.setattr("speccache.storage.local._MOUNTS", mounts)
    preflight = speccache.Writer(tmp_path / "cache", PROMPTS, speccache.Recipe([], {})).preview()
    assert ("Mountpoint for S3" in str(preflight.refusal)) == is_ours


def test_tmpdir_must_hold_the_head_too(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1 << 20))
    recipe = speccache.Recipe([], {}, head_bytes=2 << 20)
    writer = speccache.Writer(f"memory://{tmp_path.name}/c", PROMPTS, recipe, shard_tokens=4)
    assert "Set TMPDIR" in writer.preview().refusal


def test_a_container_with_other_process_ids_keeps_our_staged_shard(tmp_path):
    if subprocess.run(["env", *NEW_PIDS, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs permission to make a PID namespace")
    clean = "import sys, speccache.storage as s; s.open_store(sys.argv[1]).remove_abandoned()"
    with open_store(tmp_path).stage("shard") as staged:
        staged.stream.write(b"values")
        subprocess.run([*NEW_PIDS, sys.executable, "-c", clean, tmp_path], check=True)
        assert staged.publish()
    assert files_of(tmp_path) == {"shard": b"values"}
