"""What the core takes from its surroundings: the home folder, and installed plug-ins."""

import hashlib
import pwd

import pytest

import speccache
from speccache.foreign.declared import Declared
from speccache.plugin import ForeignFolder, file_sha256
from tests.support.caches import make_prompts, write_cache


@pytest.fixture
def homeless(monkeypatch):
    """As in a container whose user id is in no passwd file."""
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


def test_a_user_without_a_home_can_hash(tmp_path, homeless):
    (tmp_path / "weights").write_bytes(b"weights")
    assert file_sha256(tmp_path / "weights") == hashlib.sha256(b"weights").hexdigest()


def test_a_user_without_a_home_is_asked_for_a_folder_and_can_give_one(tmp_path, homeless):
    def derive(**declared):
        folder = ForeignFolder("theirs", tmp_path, Declared(**declared))
        return folder.derive("kind", [], lambda out: (out / "made").touch())

    with pytest.raises(speccache.StorageError, match="XDG_CACHE_HOME"):
        derive()
    assert (derive(local_cache=tmp_path / "kept") / "made").exists()


def test_a_second_package_cannot_take_a_formats_name_unnoticed(tmp_path, monkeypatch):
    (tmp_path / "rival.py").write_text(
        "from speccache.plugin import ForeignFormat\nFORMATS = [ForeignFormat('deepspec', None)]"
    )
    (info := tmp_path / "rival-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rival\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[speccache.formats]\nrival = rival:FORMATS\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_cache(tmp_path / "cache", make_prompts([3]))
    with pytest.raises(speccache.UsageError, match="Several packages register the format deepspec"):
        speccache.convert(tmp_path / "cache", tmp_path / "theirs", to="deepspec")
