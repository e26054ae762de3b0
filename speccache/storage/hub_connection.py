"""Reads one commit of a repository on the Hugging Face Hub, within the Hub's rate limits.

`HfFileSystem` follows the branch, and spends several rate-limited requests on each range.
"""

import json
import re
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from speccache.errors import StorageError, UsageError
from speccache.reporting import Reporter
from speccache.storage.connection import RetryingFileSystem
from speccache.threads import ThreadPool

T = TypeVar("T")
Listing = dict[str, dict[str, Any]]

HOW_TO_LOG_IN = "Check the URL, and give a token that has access, by `hf auth login` or HF_TOKEN."
# The limits on requests reset within five minutes. The one on commits is not documented.
_MAX_RATE_LIMITED_SECONDS = 2 * 3600
_DEFAULT_RESET_SECONDS = 60
# The last two mean that another commit came first.
_TRANSIENT = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED)


class Repository:
    """The part of fsspec's interface that `RemoteStore` reads through, at a pinned commit."""

    async_impl = False

    def __init__(self, url: str) -> None:
        try:
            self.uri = uri = hub.parse_hf_uri(url)
        except ValueError:
            raise UsageError(
                f"{url} names no repository. Give hf://datasets/OWNER/NAME, which @REVISION and "
                "/FOLDER may follow."
            ) from None
        self.api = hub.HfApi()
        #: The keywords by which the client's functions name it.
        self.named: dict[str, Any] = {"repo_id": uri.id, "repo_type": uri.type}
        #: None if the repository does not exist, or is hidden from this user.
        self.commit: str | None = None
        self._listings: dict[tuple[str, str], Listing] = {}
        self._locations: dict[str, str] = {}

    def pin(self) -> None:
        """Read from the revision's latest commit from now on."""
        try:
            self.commit = self.api.repo_info(
                **self.named,
                revision=self.uri.revision,
                expand=["sha"],  # type: ignore[arg-type]
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
            ).sha
        except errors.RepositoryNotFoundError as error:
            if self.commit or isinstance(error, errors.GatedRepoError):
                raise

    def ls(self, path: str, detail: bool) -> list[dict[str, Any]]:
        return list(self._listing(path.strip("/")).values())

    def info(self, path: str) -> dict[str, Any]:
        path = path.strip("/")
        listing = self._listing(path.rpartition("/")[0])
        if path and path not in listing:
            raise FileNotFoundError(path)
        return listing[path] if path else {"type": "directory", "size": None}

    def cat_ranges(
        self, paths: list[str], starts: list[int], stops: list[int], *, batch_size: int = 8
    ) -> list[bytes | BaseException]:
        with ThreadPool(batch_size) as pool:
            reads = [pool.submit(self._read, *s) for s in zip(paths, starts, stops, strict=True)]
            return [read.exception() or read.result() for read in reads]

    def _listing(self, folder: str) -> Listing:
        if (commit := self.commit) is None:
            raise FileNotFoundError(folder)
        if (commit, folder) not in self._listings:
            found: Listing = {}
            if not folder or self.info(folder)["type"] == "directory":
                for entry in self.api.list_repo_tree(
                    **self.named, path_in_repo=folder, revision=commit
                ):
                    size = entry.size if isinstance(entry, hub.RepoFile) else None
                    kind = "directory" if size is None else "file"
                    found[entry.path] = {"name": entry.path, "type": kind, "size": size}
            self._listings[commit, folder] = found
        return self._listings[commit, folder]

    def _read(self, path: str, start: int, stop: int) -> bytes:
        """The Hub redirects to a signed URL, which needs no further request until it expires."""
        url = hub.hf_hub_url(**self.named, filename=path.strip("/"), revision=self.commit)
        for resolves in (url not in self._locations, True):
            if resolves:
                self._locations[url] = hub.get_hf_file_metadata(url).location
            location = self._locations[url]
            # The token is for the Hub alone.
            headers = build_hf_headers() if urlsplit(location)[:2] == urlsplit(url)[:2] else {}
            headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            response = hub.get_session().get(
                location, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
            if resolves or not response.is_client_error:
                break
        hub.hf_raise_for_status(response)
        return response.content


class HubConnection(RetryingFileSystem):
    """Needs no client for each process, since huggingface_hub renews its session after a fork."""

    def __init__(self, url: str, reporter: Reporter) -> None:
        self.repository = Repository(url)
        self._reporter = reporter
        super().__init__(url)
        self.is_object_store = True
        self.call("look up the repository", Repository.pin)

    def _connect(self) -> str:
        return self.repository.uri.path_in_repo

    def _attempt(self, operation: Callable[[Any], T]) -> T:
        waited = 0
        while True:
            try:
                return operation(self.repository)
            except errors.RemoteEntryNotFoundError as error:
                raise FileNotFoundError(str(error)) from None
            except Exception as error:
                # The client wraps the Hub's reply to an upload in another error.
                reply = error.__cause__
                cause = reply if isinstance(reply, errors.HfHubHTTPError) else error
                response: Any = getattr(cause, "response", None)
                status = response and response.status_code
                self._has_answered |= status is not None
                if status != HTTPStatus.TOO_MANY_REQUESTS or waited >= _MAX_RATE_LIMITED_SECONDS:
                    if remedy := _remedy(cause, status):
                        text = " ".join(self._describe(cause).split())
                        raise StorageError(f"{self.url}: {text}. {remedy}") from None
                    raise
                waited += (seconds := _reset_seconds(response.headers) + 1)
            self._reporter.warn(f"The Hub's rate limit was reached. Waiting for {seconds} s.")
            time.sleep(seconds)


def _remedy(error: Exception, status: int | None) -> str | None:
    """Return None for an error that a retry may cure."""
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            "Check the revision, or create that branch. If the repository's history was squashed "
            "meanwhile, open the cache again."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.UNAUTHORIZED:
        return HOW_TO_LOG_IN
    if status == HTTPStatus.FORBIDDEN:
        return "Check the token's permissions, and the account's quota."
    # The client raises a ValueError for a file that the Hub refuses.
    is_refused = isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError)
    if is_refused or (status and status // 100 == 4 and status not in _TRANSIENT):
        return "Fix that, and try again."
    return None


def _reset_seconds(headers: Mapping[str, str]) -> int:
    found = re.search(r";\s*t=([0-9]+)", headers.get("RateLimit", ""))
    found = re.fullmatch(r"([0-9]+)", headers.get("Retry-After", "")) or found
    return min(int(found[1]), _MAX_RATE_LIMITED_SECONDS) if found else _DEFAULT_RESET_SECONDS
