"""Direct writes give the bytes that were appended, and those can be read at any time."""

import errno
import os

import numpy as np
import pytest

from speccache.storage import appending, local, open_store


@pytest.fixture
def staged(tmp_path, monkeypatch):
    monkeypatch.setattr(appending, "_BUFFER_BYTES", 8192)
    monkeypatch.setattr(local, "_mounts_of", lambda location: [(b"ext4", b"disk")])
    with open_store(tmp_path).stage("file") as staged:
        yield staged


def fail_with(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("way", ["direct", "refused", "cached"])
def test_any_range_reads_back_while_the_file_grows(tmp_path, monkeypatch, staged, way):
    random, written = np.random.default_rng(0), b""
    appender = staged.appender(cached=way == "cached")
    assert isinstance(appender, appending.DirectAppender) == (way != "cached")
    with monkeypatch.context() as patch:
        if way == "refused":
            patch.setattr(os, "open", fail_with(errno.EINVAL))
        for size in [8192, 0, 1, 8191, 30_000, *random.integers(9000, size=40)]:
            appender.append(data := random.bytes(size))
            written += data
            start, stop = sorted(random.integers(max(0, len(written) - 20_000), len(written), 2))
            assert appender.read(start, stop - start) == written[start:stop]
        appender.finish()
    staged.publish()
    assert (tmp_path / "file").read_bytes() == written


def test_a_write_that_fails_in_the_background_is_raised(monkeypatch, staged):
    appender = staged.appender(cached=False)
    monkeypatch.setattr(os, "pwrite", fail_with(errno.ENOSPC))
    appender.append(bytes(8192))
    with pytest.raises(OSError, match="No space"):
        appender.finish()
