"""Fills a staged file from front to back, past the page cache where that is cheaper."""

import errno
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import BinaryIO

import numpy as np

from speccache.format.hashing import Bytes
from speccache.threads import ThreadPool

_BUFFER_BYTES = 4 << 20
# O_DIRECT needs only a block's alignment. Huge pages make it cheaper.
_ALIGNMENT = 2 << 20


class Appender:
    """One thread appends. Any may read what has been appended."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._lock = threading.Lock()

    def append(self, data: Bytes) -> None:
        with self._lock:
            self._stream.write(data)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._stream.flush()
        return os.pread(self._stream.fileno(), size, offset)

    def finish(self) -> None:
        """Hand the last bytes to the file."""
        self._stream.flush()

    def close(self) -> None:
        pass


class DirectAppender(Appender):
    """Writes whole buffers with O_DIRECT, one while the other fills.

    The page cache would cost several times the CPU time, and a capture's terabytes would evict
    all else from it, such as the weights of streamed layers.
    """

    def __init__(self, stream: BinaryIO, location: Path) -> None:
        super().__init__(stream)
        self._location = location
        memory = np.empty(2 * _BUFFER_BYTES + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][: 2 * _BUFFER_BYTES]
        self._filling, self._other = aligned.reshape(2, -1)
        #: Where in the file the filling buffer starts, and how many bytes it has.
        self._start = self._filled = 0
        self._descriptor: int | None = None
        self._is_refused = False
        self._pool = ThreadPool(1, "speccache-direct")
        self._writing: Future[None] | None = None

    def append(self, data: Bytes) -> None:
        rest = np.frombuffer(data, np.uint8)
        with self._lock:
            while len(rest):
                room = self._filling[self._filled :]
                count = min(len(rest), len(room))
                # numpy copies without the GIL.
                room[:count], rest = rest[:count], rest[count:]
                self._filled += count
                if count == len(room):
                    self._await_write()
                    full = self._filling.data
                    self._writing = self._pool.submit(self._write, full, self._start)
                    self._filling, self._other = self._other, self._filling
                    self._start, self._filled = self._start + len(full), 0

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            in_file = min(size, max(0, self._start - offset))
            first = max(0, offset - self._start)
            buffered: bytes = self._filling[first : first + size - in_file].tobytes()
            # Reading ahead must not cache a page that is still being written.
            self._await_write()
            return os.pread(self._stream.fileno(), in_file, offset) + buffered

    def finish(self) -> None:
        self._await_write()
        self._write_cached(self._filling.data[: self._filled], self._start)

    def close(self) -> None:
        self._pool.shutdown()
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _await_write(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _write(self, data: memoryview, offset: int) -> None:
        count = 0
        try:
            if not self._is_refused:
                if self._descriptor is None:
                    self._descriptor = os.open(self._location, os.O_WRONLY | os.O_DIRECT)
                count = os.pwrite(self._descriptor, data, offset)
        except OSError as error:
            # The mount may not support it, and a umask may forbid a second open.
            if error.errno not in (errno.EINVAL, errno.EACCES):
                raise
            self._is_refused = True
        self._write_cached(data[count:], offset + count)

    def _write_cached(self, data: memoryview, offset: int) -> None:
        while len(data):
            count = os.pwrite(self._stream.fileno(), data, offset)
            data, offset = data[count:], offset + count
