"""A repeated flag keeps its last value, and never drops the others in silence."""

import pytest
import typer.main

from speccache.cli import make_app
from speccache.cli.repeats import describe_repeats
from tests.support.caches import make_prompts, write_cache
from tests.support.commands import run, run_json

COMMANDS = typer.main.get_command(make_app()).commands


def repeats(name, *words):
    command = COMMANDS[name]
    return list(describe_repeats(command, command.context_class(command), list(words)))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_collects_its_values_or_names_the_last(name):
    options = [option for option in COMMANDS[name].params if option.opts[0].startswith("--")]
    assert options
    for option in options:
        flag = option.opts[0]
        if option.secondary_opts:
            (warning,) = repeats(name, flag, option.secondary_opts[0])
            assert warning.endswith(f"is used: {option.secondary_opts[0]}.")
        elif option.is_flag:
            assert repeats(name, flag, flag) == []
        elif option.multiple:
            assert repeats(name, flag, "a=1", flag, "b=2") == []
        else:
            assert repeats(name, flag, "1") == []
            assert repeats(name, flag, "1", f"{flag}=2") == [
                f"{flag} was given 2 times, and only the last is used: '2'."
            ]
        if flag.endswith("-option"):
            assert repeats(name, flag, "a=1", flag, "b=2", flag, "a=3") == [
                f"{flag} a was given 2 times, and only the last is used: '3'."
            ]


def test_the_command_still_runs_and_warns_once(tmp_path):
    write_cache(tmp_path, make_prompts([3, 4]))
    words = ("inspect", tmp_path, "--sample", 0, "--sample", 1)
    warning = "--sample was given 2 times, and only the last is used: '1'."
    assert run(*words).stderr.count(warning) == 1
    repeated, single = run_json(*words), run_json("inspect", tmp_path, "--sample", 1)
    assert warning in repeated["warnings"] and warning not in single["warnings"]
    assert repeated["sample"] == single["sample"]
