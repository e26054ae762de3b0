"""Progress as a bar on a terminal, and as a plain line now and then in a log."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from speccache.reporting import format_bytes, format_shares

_LOG_SECONDS = 15.0
# Work that ends sooner than this needs no line in a log.
_SILENT_SECONDS = 2.0
_ALWAYS_LOGGED = ("capture", "convert")


@dataclass
class _Stage:
    name: str
    unit: str
    started: float
    #: Done before this run, which says nothing of its speed.
    head_start: int
    done: int
    total: int | None
    #: Where the time goes, in a capture.
    shares: str = ""

    def figures(self, now: float) -> str:
        def amount(count: float) -> str:
            return format_bytes(count) if self.unit == "bytes" else f"{count:,.0f} {self.unit}"

        parts = [amount(self.done)]
        if self.total:
            done = format_bytes(self.done) if self.unit == "bytes" else f"{self.done:,}"
            parts = [f"{self.done * 100 // self.total}%", f"{done} of {amount(self.total)}"]
        if (
            now > self.started
            and (rate := (self.done - self.head_start) / (now - self.started)) > 0
        ):
            parts.append(f"{amount(rate)}/s")
            if self.total:
                minutes, seconds = divmod(round((self.total - self.done) / rate), 60)
                parts.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        return ", ".join(parts) + (f" ({self.shares})" if self.shares else "")


class ProgressDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._stage: _Stage | None = None
        self._live: Live | None = None
        self._next_line = 0.0
        self._shares = ""

    def show_time(self, seconds: Mapping[str, float]) -> None:
        """Show these with the next update."""
        self._shares = format_shares(seconds)

    def update(self, name: str, done: int, total: int | None, unit: str) -> None:
        now = monotonic()
        with self._lock:
            stage, shares, self._shares = self._stage, self._shares, ""
            if stage is None or stage.name != name or done < stage.done:
                self._end_bar()
                self._stage = stage = _Stage(name, unit, now, done, done, total)
                self._next_line = now + _SILENT_SECONDS
            elif done == stage.done == total:
                return
            stage.done, stage.total, stage.shares = done, total, shares
            if self._console.is_interactive:
                if done == total:
                    self._end_bar()
                elif self._live is None:
                    self._live = Live(
                        console=self._console,
                        get_renderable=self._bar,
                        refresh_per_second=4,
                        transient=True,
                        redirect_stdout=False,
                    )
                    self._live.start()
                is_due = False
            else:
                is_due = now >= self._next_line
            if is_due or (
                done == total and (name in _ALWAYS_LOGGED or now - stage.started > _SILENT_SECONDS)
            ):
                self._console.print(Text(f"{name}: {stage.figures(now)}"))
                self._next_line = now + _LOG_SECONDS

    def close(self) -> None:
        with self._lock:
            self._end_bar()

    def _end_bar(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        if (stage := self._stage) is not None:
            figures = stage.figures(monotonic())
            width = max(5, min(40, self._console.width - len(stage.name) - len(figures) - 3))
            row.add_row(
                Text(stage.name), ProgressBar(stage.total, stage.done, width), Text(figures)
            )
        return row
