"""Each process's heartbeat record in runs/, and rank 0's summary, which other ranks poll."""

import contextlib
import datetime
import itertools
import json
import os
import platform
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib import metadata
from typing import Any

from speccache.errors import CaptureError, DamagedFileError
from speccache.format import paths
from speccache.format.identity import differences
from speccache.storage import Store
from speccache.threads import starting_threads
from speccache.writing.ranks import Rank
from speccache.writing.timing import Timeline

#: What rank 0 tells the other ranks while a job runs.
JOB_FOLDER = f"{paths.RUNS}/job"
JOB_NAME = re.compile(r"(status|assignment)-[0-9a-f]+\.json")
#: The digests of input files, which ranks compute for each other.
HASH_FOLDER = f"{paths.RUNS}/hashes"
_STATUS_NAME = re.compile(r"status-[0-9a-f]+\.json")
_MAX_HEARTBEAT_SECONDS = 2.0
_SILENT_POLLS = 12
_MAX_RECORD_BYTES = 1 << 20
#: The settings that repair cannot find in a plan's identity.
KEPT_SETTINGS = (
    "model",
    "data",
    "chat_template",
    "prompt_source",
    "engine_options",
    "fsdp",
    "ep",
    "stream_layers",
    "max_reject_rate",
)


class RunLog:
    """This process's record, and its view of the job. Only rank 0 reads the others' records."""

    def __init__(
        self,
        store: Store,
        rank: Rank,
        environment: Mapping[str, str],
        stall_timeout: float,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._store = store
        self._rank = rank
        self._stall_timeout = stall_timeout
        self._heartbeat_seconds = min(_MAX_HEARTBEAT_SECONDS, stall_timeout / 5)
        started = datetime.datetime.now(datetime.UTC)
        token = secrets.token_hex(4)
        self._name = f"speccache-{started:%Y%m%dT%H%M%SZ}-rank{rank.number}-{token}.json"
        self._status_name = f"status-{token}.json"
        self._has_status = rank.is_rank_zero and rank.world_size > 1
        self.started_at = started.timestamp()
        self._started = time.monotonic()
        # What has not changed since this process started may be a dead job's.
        self._earlier = self._stamps() if rank.is_rank_zero else {}
        self._earlier_statuses = self._statuses() if rank.world_size > 1 else {}
        names = self._earlier if rank.is_rank_zero else store.names(paths.RUNS)
        self._last_earlier = max(filter(paths.RUN_NAME.fullmatch, names), default=None)
        self._peer_records: dict[str, tuple[int, dict[str, Any]]] = {}
        self._beats = itertools.count()
        self._progress = 0
        self._saving = threading.Lock()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="speccache-run-log", daemon=True)
        self._changed = self._busy = False
        self._counts: Counter[str] = Counter()
        self._record: dict[str, Any] = {
            "started": started.isoformat(timespec="microseconds"),
            "host": platform.node(),
            "working_folder": os.getcwd(),  # noqa: PTH109
            "rank": rank.number,
            "world_size": rank.world_size,
            "environment": _base_environment() | dict(environment),
            "state": "running",
        } | ({"settings": _kept(settings)} if settings else {})
        #: Tokens that the other ranks have finished since this one started.
        self.peer_tokens = 0
        self.timeline = Timeline()

    def start(self) -> None:
        if not self._thread.is_alive():
            self._save()
            if self._has_status:
                # Killed jobs' statuses must not pile up. A live job soon writes its own again.
                self._remove_statuses(self._earlier_statuses)
            with starting_threads():
                self._thread.start()

    def note(self, **facts: Any) -> None:
        """Add to the record, and save it at once if it has been started."""
        with self._lock:
            self._record |= facts
            self._changed = True
        if self._thread.is_alive():
            self._save()

    def count(self, **amounts: float) -> None:
        with self._lock:
            self._counts.update(amounts)
            self._changed = True

    @contextlib.contextmanager
    def busy(self, is_busy: bool = True) -> Iterator[None]:
        """Report progress during a step that writes nothing, such as loading the model."""
        was_busy, self._busy = self._busy, is_busy
        try:
            yield
        finally:
            self._busy = was_busy

    def note_other_environments(self) -> list[str]:
        """Record and return what differs between this process and those that wrote here before."""
        before = environments(map(self._read, self._earlier))
        changes = environment_changes(before, [self._record["environment"]])
        self._record["environment_changes"] = changes
        return changes

    def has_assigned_peer(self) -> bool:
        """On rank 0: whether a live rank, in a job of this size, has been given its shards."""

        def is_assigned(record: dict[str, Any]) -> bool:
            is_running = record.get("state") == "running"
            return is_running and "assignment" in record and self._is_of_this_size(record)

        # A killed rank's record also says that it runs, but stops changing.
        polls = _SILENT_POLLS if any(map(is_assigned, map(self._read, self._earlier))) else 0
        while not any(map(is_assigned, self._peers())):
            if (polls := polls - 1) < 0:
                return False
            time.sleep(self._heartbeat_seconds / 4)
        return True

    def announced_workers(self) -> dict[int, str]:
        """On rank 0: the other ranks that have asked for a window's shards, as of the last poll."""
        records = [record for _, record in self._peer_records.values()]
        running = (r for r in records if r.get("state") == "running" and self._is_of_this_size(r))
        return {r["rank"]: r["worker"] for r in running if "worker" in r and r["rank"]}

    def await_exit(self, workers: Collection[str], tick: Callable[[], None]) -> None:
        """On rank 0: wait until these processes of an earlier job have ended or fallen silent."""
        records = {name: self._read(name) for name in (self._earlier if workers else ())}
        names = [name for name, record in records.items() if record.get("worker") in workers]
        seen, silent_polls = None, 0
        while silent_polls < _SILENT_POLLS:
            running = [r for r in map(self._read, names) if r.get("state") == "running"]
            if not running:
                return
            seen, silent_polls = running, silent_polls + 1 if running == seen else 0
            tick()
            time.sleep(self._heartbeat_seconds / 4)

    def announced_assignments(self) -> list[Any]:
        """On other ranks: the checksum of the assignment that each live rank 0 has decided on."""
        statuses = self._new_statuses(self._statuses())
        return [status["assignment"] for status in statuses if status.get("assignment")]

    def wait(
        self,
        is_done: Callable[[], bool],
        describe: Callable[[], str],
        tick: Callable[[], None] = lambda: None,
        other_progress: Callable[[], object] = lambda: None,
    ) -> None:
        """Poll until `is_done`. Give up when another rank fails, or none makes progress."""
        seen, idle, pause = None, 0.0, 0.01
        shards: int | None = None
        polled = time.monotonic()
        while not is_done():
            progress, failure = self._poll()
            # A rank that was started again may still hear of its own earlier failure.
            if failure and failure["rank"] != self._rank.number and not is_done():
                raise CaptureError(
                    f"Gave up waiting for {describe()}, since rank {failure['rank']} failed: "
                    f"{failure['error']}"
                )
            # A long gap between polls means that this process was suspended, and its peers too.
            now = time.monotonic()
            idle, polled = idle + min(now - polled, self._stall_timeout / 5), now
            if shards is None or idle > self._stall_timeout or self._rank.is_rank_zero:
                # Shards are also a sign of life when rank 0 is not there to report any.
                before, shards = shards, len(self._store.names(paths.SHARDS))
                idle = idle if shards == before else 0.0
            if (signs := (progress, other_progress())) != seen:
                seen, idle = signs, 0.0
            elif idle > self._stall_timeout:
                raise CaptureError(
                    f"No rank has made progress for {self._stall_timeout:g} s, while waiting for "
                    f"{describe()}. Run the same command again, on any number of ranks: it "
                    "resumes. If the ranks are only slow, raise --stall-timeout."
                    + self._last_earlier_failure()
                )
            tick()
            time.sleep(pause)
            pause = min(1.5 * pause, self._heartbeat_seconds / 2)

    def stop(self, error: BaseException | None) -> None:
        if not self._thread.is_alive():
            return
        self._stopped.set()
        self._thread.join()
        self._record["state"] = "failed" if error else "done"
        if error:
            self._record["error"] = str(error)[:2000] or type(error).__name__
        # On a full disk, a failure to save the record must not hide the original error.
        with contextlib.suppress(OSError):
            self._changed = True
            self._save()
            if self._has_status and not error:
                self._remove_statuses([self._status_name])

    def discard(self) -> None:
        """Remove the record of a run that has written nothing else."""
        with contextlib.suppress(OSError):
            self._store.remove(paths.STAGING)
            self._store.remove(paths.RUNS, re.compile(re.escape(self._name)))

    def _beat(self) -> None:
        # Rank 0 begins quickly, since the others take their shards only once they see it alive.
        pause = min(0.05, self._heartbeat_seconds) if self._has_status else self._heartbeat_seconds
        while not self._stopped.wait(pause):
            pause = min(1.5 * pause, self._heartbeat_seconds)
            with contextlib.suppress(OSError):
                if (
                    self._changed
                    or self._busy
                    or self._rank.world_size > 1
                    or "worker" in self._record
                ):
                    self._save()

    def _save(self) -> None:
        # One at a time, so that an older record never replaces a newer one.
        with self._saving:
            with self._lock:
                self._progress += self._changed or self._busy
                self._changed = False
                record = self._record | {name: round(n, 3) for name, n in self._counts.items()}
            record["seconds"] = round(time.monotonic() - self._started, 3)
            if spent := self.timeline.seconds():
                record["time"] = {name: round(seconds, 3) for name, seconds in spent.items()}
            record["progress"] = self._progress
            text = json.dumps(record, indent=1)
            self._store.overwrite(f"{paths.RUNS}/{self._name}", text.encode())
            if self._has_status:
                self._save_status(record)

    def _save_status(self, record: dict[str, Any]) -> None:
        progress, failure = self._poll()
        has_failed = record["state"] == "failed"
        if has_failed:
            failure = failure or {"rank": 0, "error": record["error"]}
        status = {
            "world_size": self._rank.world_size,
            "beat": next(self._beats),
            "progress": [self._progress, progress],
            "failure": failure,
            "assignment": None if has_failed else record.get("assignment"),
        }
        self._store.overwrite(f"{JOB_FOLDER}/{self._status_name}", json.dumps(status).encode())

    def _poll(self) -> tuple[int, dict[str, Any] | None]:
        """Return a number that changes when another rank makes progress, and any failure."""
        if not self._rank.is_rank_zero:
            statuses = self._statuses()
            progress = hash(str([status.get("progress") for status in statuses.values()]))
            failures = [status.get("failure") for status in self._new_statuses(statuses)]
            return progress, failures[0] if failures and all(failures) else None
        records = self._peers()
        peers = list(filter(self._is_of_this_size, records))
        self.peer_tokens = sum(record.get("tokens", 0) for record in peers)
        alive = {self._rank.number} | {r["rank"] for r in peers if r["state"] != "failed"}
        failed = ({"rank": r["rank"], "error": r["error"]} for r in peers if r["rank"] not in alive)
        return hash(str([record.get("progress") for record in records])), next(failed, None)

    def _stamps(self) -> dict[str, int]:
        stamps = self._store.stamps(paths.RUNS, paths.RUN_NAME)
        stamps.pop(self._name, None)
        return stamps

    def _peers(self) -> list[dict[str, Any]]:
        """Return the records that have changed since this process started."""
        known = {name: entry for name, entry in self._peer_records.items() if entry[1]}
        self._peer_records = records = {
            name: known[name] if known.get(name, [None])[0] == stamp else (stamp, self._read(name))
            for name, stamp in sorted(self._stamps().items())
            if self._earlier.get(name) != stamp
        }
        return [record for _, record in records.values()]

    def _statuses(self) -> dict[str, dict[str, Any]]:
        names = filter(_STATUS_NAME.fullmatch, self._store.names(JOB_FOLDER))
        return {name: read_object(self._store, f"{JOB_FOLDER}/{name}") for name in names}

    def _remove_statuses(self, names: Iterable[str]) -> None:
        self._store.remove(JOB_FOLDER, re.compile("|".join(map(re.escape, names))))

    def _new_statuses(self, statuses: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            status
            for name, status in statuses.items()
            if status != self._earlier_statuses.get(name) and self._is_of_this_size(status)
        ]

    def _is_of_this_size(self, record: dict[str, Any]) -> bool:
        return record.get("world_size") == self._rank.world_size

    def _last_earlier_failure(self) -> str:
        """A peer that failed before this rank started cannot be told from an older job."""
        last = self._read(self._last_earlier) if self._last_earlier else {}
        if last.get("state") != "failed":
            return ""
        rank, error = last.get("rank"), last.get("error")
        return f" The last run before this one, rank {rank}, failed: {error}"

    def _read(self, name: str) -> dict[str, Any]:
        return read_object(self._store, f"{paths.RUNS}/{name}")


def read_runs(store: Store) -> dict[str, dict[str, Any]]:
    """Return the records of runs/ by name, oldest first."""
    names = filter(paths.RUN_NAME.fullmatch, store.names(paths.RUNS))
    runs = [(name, read_object(store, f"{paths.RUNS}/{name}")) for name in names]
    # A name gives only the second, and then random digits.
    return dict(sorted(runs, key=lambda item: str(item[1].get("started", ""))))


def environments(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the hardware and versions of the runs that wrote any tokens."""
    found = (record.get("environment") for record in records if record.get("tokens"))
    return [environment for environment in found if isinstance(environment, dict)]


def environment_changes(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> list[str]:
    found = (change for pair in itertools.product(before, now) for change in differences(*pair))
    return sorted({f"{name} was {old} and is {new}" for name, old, new in found})


def old_fsdp_warning(store: Store) -> str | None:
    """Return a warning if release 0.1.0 wrote shards with --fsdp, which could load wrongly."""
    for record in read_runs(store).values():
        match record:
            case {"environment": {"speccache": "0.1.0"}, "settings": {"fsdp": int(n)}} if n > 1:
                return (
                    "speccache 0.1.0 wrote to this cache with --fsdp, which gave wrong hidden "
                    "states for some model families. Check the complete cache with `speccache "
                    "validate CACHE --teacher MODEL --stream-layers`."
                )
    return None


def read_object(store: Store, path: str, limit: int = _MAX_RECORD_BYTES) -> dict[str, Any]:
    """Return a JSON object from runs/, or an empty one. It has no checksum, so it may be wrong."""
    try:
        return dict(json.loads(store.read(path, limit)))
    except (DamagedFileError, OSError, ValueError, TypeError, RecursionError):
        return {}


def _kept(settings: Mapping[str, Any]) -> dict[str, Any]:
    # An option's text may be a secret. Any that decides the values is in the identity.
    options = settings.get("engine_options", {})
    numbers = {name: value for name, value in options.items() if isinstance(value, int | float)}
    return {name: settings.get(name) for name in KEPT_SETTINGS} | {"engine_options": numbers}


def _base_environment() -> dict[str, str]:
    versions = {"machine": platform.machine()}
    for package in ("speccache", "pyarrow", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
