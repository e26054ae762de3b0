"""Results go to stdout, as text or JSON. Notes, progress and errors go to stderr."""

import contextlib
import json
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Annotated, Any, Self, TextIO, cast

import typer
from rich.console import Console
from rich.text import Text

from speccache.cli.progress import ProgressDisplay
from speccache.errors import MORE_MEMORY, SpeccacheError, remedy_for
from speccache.reporting import Reporter

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]

# Control characters but tab and newline, those that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_AGAIN = "and run the command again."
_earlier_warnings: ContextVar[tuple[str, ...]] = ContextVar("earlier_warnings", default=())


def printable(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1, which here means that the cache is invalid.
        raise BrokenPipeError


class _BestEffortStream:
    """A stream that may be lost: a closed or full log stops no work, and changes no exit code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError:
            _discard(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _discard(stream: TextIO) -> None:
    """Python would otherwise fail again as it exits, on what the stream still holds."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def _native_prints_to_stderr() -> Iterator[None]:
    """gloo and NCCL print to the descriptor itself, past `sys.stdout`."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # Either may be closed.
            os.fstat(2)
            kept = os.dup(1)
            undo.callback(os.close, kept)
            undo.callback(os.dup2, kept, 1)
            os.dup2(2, 1)
        yield


class Terminal(Reporter):
    """Set `quiet` on ranks other than the first, which then print only warnings and errors."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.quiet = False
        self._warnings = list(_earlier_warnings.get())
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        self._stdout = sys.stdout
        self._out = _Console(file=sys.stdout, soft_wrap=True)
        self._err = Console(file=cast(TextIO, _BestEffortStream(sys.stderr)), soft_wrap=True)
        self._progress = ProgressDisplay(self._err)
        self._diversion = contextlib.ExitStack()

    def note(self, message: str | Text) -> None:
        if not self.quiet:
            self._err.print(_as_text(message))

    def warn(self, message: str) -> None:
        self._warnings.append(message)
        self._err.print(Text.assemble(("Warning: ", "yellow"), printable(message)))

    def progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        if not self.quiet:
            self._progress.update(stage, done, total, unit)

    def time_spent(self, seconds: Mapping[str, float]) -> None:
        self._progress.show_time(seconds)

    def result(self, report: dict[str, Any], lines: Iterable[str | Text]) -> None:
        self._progress.close()
        if self.quiet:
            return
        self._diversion.close()
        if self.as_json:
            warnings = list(dict.fromkeys([*self._warnings, *report.get("warnings", ())]))
            print(json.dumps(report | {"warnings": warnings}), file=self._stdout, flush=True)
        else:
            for line in lines:
                self._out.print(_as_text(line))

    @contextlib.contextmanager
    def running(self, interrupted: str = "Interrupted.") -> Iterator[Self]:
        """Turn errors into a message and an exit code, and keep libraries' prints off stdout."""
        try:
            with (
                contextlib.closing(self._progress),
                contextlib.redirect_stdout(sys.stderr),
                self._diversion,
            ):
                if self.as_json:
                    self._diversion.enter_context(_native_prints_to_stderr())
                yield self
        except typer.Exit:
            raise
        except SpeccacheError as error:
            raise self._fail(str(error), error.exit_code) from None
        except KeyboardInterrupt:
            raise self._fail(interrupted, 130) from None
        except BrokenPipeError:
            _discard(self._stdout)
            raise typer.Exit(141) from None
        except OSError as error:
            raise self._fail(f"{error}. {remedy_for(error)}, {_AGAIN}", 2) from None
        except MemoryError as error:
            detail = f" ({error})" if str(error) else ""
            raise self._fail(f"Out of memory{detail}. {MORE_MEMORY}, {_AGAIN}", 2) from None
        except ImportError as error:
            remedy = "Check the installation, and the limit on memory (ulimit -v)"
            raise self._fail(
                f"A library cannot be loaded: {error}. {remedy}, {_AGAIN}", 2
            ) from None
        except Exception as error:
            # Not the user's mistake. Python's own exit code, 1, would call the cache invalid.
            traceback.print_exc()
            raise self._fail(f"Unexpected {type(error).__name__}: {error}", 2) from None

    def _fail(self, message: str, exit_code: int) -> typer.Exit:
        self._err.print(Text.assemble(("Error: ", "bold red"), printable(message)))
        if self.as_json and not self.quiet:
            report = {"error": message, "exit_code": exit_code}
            _BestEffortStream(self._stdout).write(json.dumps(report) + "\n")
        return typer.Exit(exit_code)


@contextlib.contextmanager
def warned_of(messages: list[str]) -> Iterator[None]:
    """Print warnings before a command starts, and add them to the --json of its own Terminal."""
    for message in messages:
        Terminal(as_json=False).warn(message)
    token = _earlier_warnings.set(tuple(messages))
    try:
        yield
    finally:
        _earlier_warnings.reset(token)


def _as_text(line: str | Text) -> Text:
    # Text is never parsed as markup.
    return line if isinstance(line, Text) else Text(printable(line))
