"""Measures where a rank's time goes, and says what to change if too little goes to the forward."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, Literal, NamedTuple, get_args

from speccache.reporting import format_shares

#: What a producer may wait for.
Cause = Literal["copy", "encode", "storage", "ranks", "window"]

_LEAST_FORWARD_SHARE = 0.8
_ADVICE: dict[Cause, str] = {
    "copy": "the copy of its values to the host. Capture fewer --layers or --fields. On a GPU, "
    "--codec int8 or compact sends fewer bytes.",
    "encode": "the threads that check, encode and hash. Give each rank more CPU cores, or capture "
    "with --codec raw and run `speccache convert` afterwards.",
    "storage": "storage. Choose a smaller --codec or fewer --layers, or give a faster --out. For "
    "a URL, also set TMPDIR to a fast disk with room for five shards of each rank.",
    "ranks": "other ranks. Their records in runs/ show what held them up. A lower --shard-tokens "
    "spreads the work more evenly, but under --fsdp leave it at its default, keep packing on, or "
    "lower --max-length.",
    "window": "the trainer to make room in the window. Give the capture fewer GPUs and the "
    "trainer more, or raise --window.",
}


class Stopwatch:
    """Adds up one thread's time in its `with` blocks. Other threads may read it meanwhile."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)

    @property
    def seconds(self) -> float:
        total, started = self._state
        return total if started is None else total + perf_counter() - started

    def __enter__(self) -> None:
        self._state = (self.seconds, perf_counter())

    def __exit__(self, *exception: object) -> None:
        self._state = (self.seconds, None)


class _Pause(NamedTuple):
    #: The host's seconds.
    causes: Mapping[Cause, float]
    #: CUDA events on the producer's stream.
    begun: Any
    ended: Any


class Timeline:
    """Divides the time of the producer's thread into pauses, and the forward, which is the rest.

    The host runs ahead of a GPU, so a pause of the host need not idle it. There a pause counts
    only for the time between two events in the GPU's stream, which are read once they are past.
    """

    def __init__(self) -> None:
        #: Records an event on the producer's stream, if that is on a GPU.
        self.record_event: Callable[[], Any] | None = None
        #: The share of the forward's time that is not a wait for other ranks.
        self.useful_share = 1.0
        self._lock = threading.Lock()
        self._started: float | None = None
        self._stopped: float | None = None
        self._paused = dict.fromkeys(get_args(Cause), 0.0)
        self._unread: deque[_Pause] = deque()
        #: The pause that is under way: its cause, its start, and its parts with other causes.
        self._open: tuple[Cause, float, defaultdict[Cause, float]] | None = None

    def start(self) -> None:
        if self._started is None:
            self._started = perf_counter()

    def stop(self) -> None:
        self._stopped = perf_counter()

    @contextlib.contextmanager
    def pause(self, cause: Cause) -> Iterator[None]:
        """Count a block's time for `cause`, except what an inner block or `charge` takes."""
        started = perf_counter()
        if self._started is None:
            yield
        elif self._open is not None:
            before = sum(self._open[2].values())
            yield
            self.charge(cause, perf_counter() - started - sum(self._open[2].values()) + before)
        else:
            record = self.record_event
            begun = record() if record else None
            self._open = (cause, started, defaultdict(float))
            ended = None
            try:
                yield
                ended = record() if record else None
            finally:
                with self._lock:
                    causes, self._open = self._open_causes(), None
                    if ended is None:
                        self._add(causes, sum(causes.values()))
                    else:
                        self._unread.append(_Pause(causes, begun, ended))
            while self._unread and self._unread[0].ended.query():
                self._read_oldest()

    def charge(self, cause: Cause, seconds: float) -> None:
        """Give a part of the pause that is under way another cause."""
        with self._lock:
            if self._open is not None:
                self._open[2][cause] += seconds

    def leave_gpu(self) -> None:
        """Wait for the last events, and use the host's clock from now on."""
        self.record_event = None
        while self._unread:
            self._unread[0].ended.synchronize()
            self._read_oldest()

    def drop_events(self) -> None:
        """Use the host's clock from now on, with no call to CUDA, which may have failed."""
        self.record_event = None
        self._unread.clear()

    def seconds(self) -> dict[str, float]:
        """Return the time so far, by part, or nothing before the start. Any thread may call it."""
        if self._started is None:
            return {}
        with self._lock:
            parts = dict(self._paused)
            for cause, seconds in self._open_causes().items():
                parts[cause] += seconds
        forward = max(0, (self._stopped or perf_counter()) - self._started - sum(parts.values()))
        parts["ranks"] += forward * (1 - self.useful_share)
        return {"forward": forward * self.useful_share, **parts}

    def _open_causes(self) -> dict[Cause, float]:
        if self._open is None:
            return {}
        cause, started, parts = self._open
        rest = max(0, perf_counter() - started - sum(parts.values()))
        return {**parts, cause: parts.get(cause, 0) + rest}

    def _read_oldest(self) -> None:
        causes, begun, ended = self._unread.popleft()
        seconds = begun.elapsed_time(ended) / 1000
        with self._lock:
            self._add(causes, seconds)

    def _add(self, causes: Mapping[Cause, float], seconds: float) -> None:
        total = sum(causes.values()) or 1
        for cause, part in causes.items():
            self._paused[cause] += seconds * part / total


def summarise(seconds: Mapping[str, float]) -> dict[str, Any] | None:
    """Return what a capture's summary says of a rank's time, or None if it computed nothing."""
    if not (total := sum(seconds.values())):
        return None
    share = seconds["forward"] / total
    cause = max(_ADVICE, key=lambda name: seconds[name]) if share < _LEAST_FORWARD_SHARE else None
    return {
        "seconds": {name: round(part, 3) for name, part in seconds.items()},
        "forward_share": round(share, 3),
        "waited_for": cause,
        "advice": cause and f"The forward waited most for {_ADVICE[cause]}",
    }


def summary_rows(summary: Mapping[str, Any] | None) -> dict[str, str]:
    if summary is None:
        return {}
    rows = {"time": format_shares(summary["seconds"]), "to go faster": summary["advice"]}
    return {name: text for name, text in rows.items() if text}
