"""A cache in a repository of the Hugging Face Hub, which is written in commits of many files."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import huggingface_hub as hub

from speccache.errors import NotACacheError, StorageError
from speccache.reporting import Reporter, format_bytes, format_count
from speccache.storage.hub_connection import HOW_TO_LOG_IN, HubConnection, Repository
from speccache.storage.range_cache import RangeCache
from speccache.storage.remote import RemoteStore

# The hard limits that the Hub documents.
_MAX_FOLDER_FILES = 10_000
_MAX_FILE_BYTES = 500 * 10**9
# Only small text files are sent within the commit itself.
_MAX_INLINE_BYTES = 64 << 20


class HubStore(RemoteStore):
    """It sees one commit, and moves on only by its own `commit`."""

    def __init__(self, url: str, ranges: RangeCache | None, reporter: Reporter) -> None:
        connection = HubConnection(url.rstrip("/"), reporter)
        super().__init__(url, ranges, connection)
        self._repository = connection.repository
        self._reporter = reporter
        self._uploaded: dict[str, hub.CommitOperationAdd] = {}
        self._pin_address()

    def require_repository(self) -> None:
        if self._repository.commit is None:
            raise NotACacheError(f"{self.name} does not exist, or is private. {HOW_TO_LOG_IN}")

    def limit_refusal(self, sizes: Mapping[str, int]) -> str | None:
        ((folder, count),) = Counter(path.rpartition("/")[0] for path in sizes).most_common(1)
        if count > _MAX_FOLDER_FILES:
            return f"{folder}/ has {count:,} files, and the Hub allows {_MAX_FOLDER_FILES:,}"
        largest = max(sizes, key=sizes.__getitem__)
        if sizes[largest] > _MAX_FILE_BYTES:
            size, most = format_bytes(sizes[largest]), format_bytes(_MAX_FILE_BYTES)
            return f"{largest} has {size}, and the Hub allows {most}"
        return None

    def upload(self, source: Path, path: str, *, replace: bool = False) -> bool:
        """Send the file's bytes. It gets its name from `commit`, which also finds conflicts."""
        if self._repository.commit is None:
            self._connection.call("create the repository", self._create)
        key = self._key(path).lstrip("/")

        def send(repository: Repository) -> hub.CommitOperationAdd:
            addition = hub.CommitOperationAdd(key, source)
            repository.api.preupload_lfs_files(
                **repository.named, additions=[addition], revision=repository.uri.revision
            )
            return addition

        addition = self._connection.call(f"write {path}", send)
        # The client drops a file that it has sent. Any other must outlive `source`.
        if addition.path_or_fileobj:
            if addition.upload_info.size > _MAX_INLINE_BYTES:
                raise self._ignored(path)
            addition = hub.CommitOperationAdd(key, source.read_bytes())
        self._uploaded[key] = addition
        return True

    def commit(self, paths: Sequence[str]) -> list[str]:
        by_key = {self._key(path).lstrip("/"): path for path in paths}
        additions = {key: self._uploaded.pop(key) for key in by_key if key in self._uploaded}

        def absent(repository: Repository) -> list[str]:
            repository.pin()
            found = repository.api.get_paths_info(
                **repository.named, paths=list(additions), revision=repository.commit
            )
            return sorted(additions.keys() - {entry.path for entry in found})

        def add_the_absent(repository: Repository) -> list[str]:
            # If the branch moves after this look, the Hub refuses the commit, and it is retried.
            if keys := absent(repository):
                repository.api.create_commit(
                    **repository.named,
                    operations=[additions[key] for key in keys],
                    commit_message=f"Add {format_count(len(keys), 'file')} from {keys[0]} on",
                    revision=repository.uri.revision,
                    parent_commit=repository.commit,
                )
            return keys

        if not additions:
            return []
        added = self._connection.call("commit", add_the_absent)
        # The client leaves out, without an error, what the repository's .gitignore names.
        if ignored := self._connection.call("look up the commit", absent):
            raise self._ignored(by_key[ignored[0]])
        self._pin_address()
        return [by_key[key] for key in additions if key not in added]

    def _create(self, repository: Repository) -> None:
        repository.api.create_repo(**repository.named, private=True, exist_ok=True)
        repository.pin()
        if repository.commit:
            self._reporter.note(
                f"Created {repository.uri.id} as a private repository. You can make it public in "
                "its settings on the Hub."
            )

    def _pin_address(self) -> None:
        if commit := self._repository.commit:
            self.address = dataclasses.replace(self._repository.uri, revision=commit).to_uri()

    def _ignored(self, path: str) -> StorageError:
        return StorageError(
            f"The Hub did not take {path} into {self.name}. Remove it from the repository's "
            ".gitignore, and run the same command again."
        )
