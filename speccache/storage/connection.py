"""An fsspec file system with retries, which is fork-safe and redacts secrets from its errors."""

import contextlib
import errno
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import fsspec

from speccache.errors import DamagedFileError, StorageError, UsageError
from speccache.extras import require_extra

T = TypeVar("T")

S3, GCS = {"s3", "s3a"}, {"gs", "gcs"}
#: These stores write an object atomically, and can create it only if it is absent.
_OBJECT_STORES = S3 | GCS | {"abfs", "abfss", "az"}
_FSSPEC_CACHES = {"blockcache", "cached", "filecache", "simplecache"}
_RETRY_SETTING = "SPECCACHE_RETRY_SECONDS"
_DEFAULT_RETRY_SECONDS = 120
_MAX_PAUSE_SECONDS = 5
_PERMANENT_ERRORS = (NotImplementedError, TypeError)
# s3fs reports S3's errors by such numbers too.
_PERMANENT_CODES = {
    *(errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS),
    *(errno.ENOSYS, errno.EMSGSIZE, errno.ENAMETOOLONG),
}
# Bytes lost or changed on their way, which s3fs reports as it does a wrong request.
_S3_BROKEN_TRANSFERS = ("BadDigest", "IncompleteBody")
_SECRET_NAME = re.compile(r"secret|token|passw|key|credential|connection_string|auth", re.I)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[^\s'\"]*=[^\s'\"]*")


class RetryingFileSystem:
    def __init__(self, url: str) -> None:
        self.url = url
        protocols = [link.partition("://")[0] for link in url.split("::")]
        if caching := _FSSPEC_CACHES.intersection(protocols):
            raise UsageError(
                f"{caching.pop()}:: would serve stale files. Leave it out of the URL, and give "
                "the Dataset a local_cache."
            )
        self.protocol = protocols[0]
        self.is_object_store = self.protocol in _OBJECT_STORES
        self._retry_seconds = _retry_seconds()
        self._has_answered = False
        # By process, since a forked child cannot use its parent's, nor safely close it.
        self._clients: dict[int, tuple[Any, contextlib.AbstractContextManager[object]]] = {}
        if self.protocol in S3:
            require_extra("s3", f"{self.protocol}://")
        try:
            self.root: str = self._connect().rstrip("/")
        except ImportError as error:
            raise UsageError(f"{self.protocol}:// needs another package: {error}.") from None
        except Exception as error:
            raise StorageError(
                f"{url} cannot be opened: {self._describe(error)}. Check the URL, and fsspec's "
                "configuration for its protocol."
            ) from None

    def call(self, task: str, operation: Callable[[Any], T]) -> T:
        """Run an operation on the file system, and retry transient errors with backoff.

        The error for a missing path is raised as it is.
        """
        deadline, pause = None, 0.1
        while True:
            try:
                result = self._attempt(operation)
            except (FileNotFoundError, NotADirectoryError, DamagedFileError, StorageError):
                self._has_answered = True
                raise
            except Exception as error:  # Each file system has errors of its own.
                deadline = deadline or time.monotonic() + self._retry_seconds
                # A server that has never answered is more likely misnamed than down.
                if _is_permanent(error) or not self._has_answered or time.monotonic() >= deadline:
                    raise self._failure(task, error) from None
            else:
                self._has_answered = True
                return result
            # Not the global generator, which a trainer has seeded for itself.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _attempt(self, operation: Callable[[Any], T]) -> T:
        if os.getpid() not in self._clients:
            self._connect()
        client, lock = self._clients[os.getpid()]
        with lock:
            if not self.is_object_store:
                client.invalidate_cache()
            try:
                return operation(client)
            except FileNotFoundError as error:
                # fsspec's HTTP client reports any failure of a look-up as an absent file.
                cause = error.__cause__ if self.protocol in ("http", "https") else None
                if cause is not None and getattr(cause, "status", None) != HTTPStatus.NOT_FOUND:
                    raise cause from None
                raise
            except (ConnectionError, EOFError):
                # Unlike an HTTP client, one with a single socket does not reconnect by itself.
                if not client.async_impl:
                    self._clients.pop(os.getpid(), None)
                raise

    def _connect(self) -> str:
        # A remembered listing would hide what other ranks publish.
        options = (
            {"use_listings_cache": False} if self.is_object_store else {"skip_instance_cache": True}
        )
        client, root = fsspec.core.url_to_fs(self.url, **options)
        lock = contextlib.nullcontext() if client.async_impl else threading.RLock()
        self._clients[os.getpid()] = client, lock
        return str(root)

    def _failure(self, task: str, error: Exception) -> StorageError:
        if _is_refusal(error):
            remedy = "Check the credentials, and that they may list the folder as well."
        elif getattr(error, "errno", None) == errno.ENOSYS:
            remedy = (
                "The server lacks a feature, such as conditional writes (If-None-Match). Work on "
                "a disk, and copy the cache's files with another tool."
            )
        elif self._has_answered and not _is_permanent(error):
            remedy = (
                f"It was tried for {self._retry_seconds:g} s. Run again once the server is back, "
                f"or raise {_RETRY_SETTING}."
            )
        else:
            remedy = "Check the URL, the endpoint and the credentials."
        return StorageError(f"Could not {task} at {self.url}: {self._describe(error)}. {remedy}")

    def _describe(self, error: Exception) -> str:
        """Some servers quote the request, credentials and all."""
        text = f"{type(error).__name__}: {error}"
        options = [getattr(client, "storage_options", {}) for client, _ in self._clients.values()]
        for settings in (os.environ, fsspec.config.conf, *options):
            for secret in _secrets(settings):
                text = text.replace(secret, "***")
        return _SECRET_IN_URL.sub("***", text)[:500].rstrip(".")


def _secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= 6 and _SECRET_NAME.search(str(name)):
            yield value


def _is_refusal(error: Exception) -> bool:
    refusals = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    return isinstance(error, PermissionError) or getattr(error, "status", None) in refusals


def _is_permanent(error: Exception) -> bool:
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict) and response.get("Error", {}).get("Code") in _S3_BROKEN_TRANSFERS:
        return False
    return (
        _is_refusal(error)
        or isinstance(error, _PERMANENT_ERRORS)
        or getattr(error, "errno", None) in _PERMANENT_CODES
    )


def _retry_seconds() -> float:
    text = os.environ.get(_RETRY_SETTING) or str(_DEFAULT_RETRY_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"{_RETRY_SETTING}={text} is no number of seconds. Correct it, or unset it.")
