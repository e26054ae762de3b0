"""The `speccache` command."""

import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from speccache.cli import (
    capture_command,
    check_commands,
    convert_command,
    copy_command,
    repair_commands,
    window,
)
from speccache.cli.repeats import describe_repeats
from speccache.cli.terminal import Terminal, warned_of
from speccache.entry_points import COMMANDS, load_plugin
from speccache.errors import UsageError
from speccache.writing.ranks import Rank

_CORE_COMMANDS: dict[str, Callable[..., None]] = {
    "capture": capture_command.capture,
    "validate": check_commands.validate,
    "inspect": check_commands.inspect,
    "diff": check_commands.diff,
    "convert": convert_command.convert,
    "copy": copy_command.copy,
    "merge": repair_commands.merge,
    "repair": repair_commands.repair,
    "unfollow": window.unfollow,
}
# click's UsageError. Newer versions of typer bring a private copy of click.
_ParseError: Any = typer.BadParameter.__base__
_REPEATS = "speccache.repeats"


class _Command(TyperCommand):
    """Reports a wrong or repeated flag as any other mistake is, under --json too."""

    allow_extra_args = True

    def get_short_help_str(self, limit: int = 0) -> str:
        """The whole first line, which the list of commands wraps. click would cut it."""
        return (self.help or "").partition("\n")[0]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            ctx.meta[_REPEATS] = list(describe_repeats(self, ctx, args))
            if not (left_over := super().parse_args(ctx, args)):
                return []
            cause = (
                f"{left_over[0]!r} belongs to no flag. A flag takes one value: repeat the flag, "
                "join a list with commas, or put a glob in quotes"
            )
        except _ParseError as error:
            cause = error.format_message().removesuffix(".")
        with Terminal(as_json=as_json).running() as terminal:
            terminal.quiet = not Rank.find().is_rank_zero
            raise UsageError(f"{cause}. See `speccache {self.name} --help`.")

    def invoke(self, ctx: Any) -> Any:
        with warned_of(ctx.meta[_REPEATS]):
            return super().invoke(ctx)


def make_app(wanted: str | None = None) -> typer.Typer:
    """Return the command line. If `wanted` is a command, no other plug-in is imported."""
    app = typer.Typer(
        callback=_options,
        help="Cache what a target model computed, for training speculative-decoding drafts.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, command in _CORE_COMMANDS.items():
        app.command(name, cls=_Command)(command)
    added = sorted(metadata.entry_points(group=COMMANDS).names - _CORE_COMMANDS.keys())
    for name in added:
        if wanted == name or wanted not in (*_CORE_COMMANDS, *added):
            _add_plugin_command(app, name)
    return app


def _add_plugin_command(app: typer.Typer, name: str) -> None:
    try:
        app.command(name, cls=_Command)(load_plugin(COMMANDS, name, "The command"))
    except UsageError as error:
        # One broken plug-in must not take the other commands with it.
        any_arguments: dict[str, Any] = {"allow_extra_args": True, "ignore_unknown_options": True}
        app.command(name, help="Not available: run it to see why.", context_settings=any_arguments)(
            _refusing(error)
        )


def _refusing(error: UsageError) -> Callable[..., None]:
    def refuse(context: typer.Context) -> None:
        with Terminal(as_json="--json" in context.args).running():
            raise error

    return refuse


def _show_version(asked: bool) -> None:
    if asked:
        print(f"speccache {metadata.version('speccache')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        make_app(next(iter(sys.argv[1:]), None))(prog_name="speccache")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, OSError, SystemError) as error:
        # Too little was left even to start, or to report. Python's exit code would be 1, "invalid".
        try:
            print(f"Error: the machine is out of resources ({error!r}).", file=sys.stderr)
        finally:
            sys.exit(2)
