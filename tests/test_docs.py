"""The manual against the product: its commands parse, its links lead somewhere, its code runs."""

import re

import pytest
import typer.main
from torch.distributed import run as torchrun

import speccache
from speccache.capturing.config_file import load_config
from speccache.cli import make_app
from tests.support.caches import REPOSITORY
from tests.support.docs import PAGES, code_blocks, command_lines
from tests.support.models import conversations, save_model, save_rows

COMMANDS = typer.main.get_command(make_app()).commands


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md"])
def test_every_command_config_and_link_is_real(page, tmp_path):
    for words in command_lines(page):
        if words[:1] == ["torchrun"]:
            torchrun.get_args_parser().parse_args(words[1:])
        for word in words:
            assert not word.startswith(("examples/", "benchmarks/")) or (REPOSITORY / word).exists()
        if "speccache" in words:
            name, *arguments = words[words.index("speccache") + 1 :]
            COMMANDS[name].make_context(name, arguments)
    for block in code_blocks(page, "yaml"):
        (tmp_path / "run.yaml").write_text(block)
        speccache.CaptureSettings.parse({"out": "cache"} | load_config(tmp_path / "run.yaml"))
    text = (REPOSITORY / page).read_text()
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = (REPOSITORY / page).parent / link if link else REPOSITORY / page
        assert file.exists(), link
        assert not anchor or anchor in anchors_of(file), f"{link}#{anchor}"


def anchors_of(file):
    headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_make_target_is_in_the_page_for_contributors():
    targets = re.findall(r"(?m)^([a-z][\w-]*):", (REPOSITORY / "Makefile").read_text())
    named = re.findall(r"`make ([\w-]+)`", (REPOSITORY / "CONTRIBUTING.md").read_text())
    assert set(named) == set(targets)


def test_every_flag_and_every_page_is_in_the_manual():
    manual = "".join((REPOSITORY / page).read_text() for page in PAGES)
    flags = {flag for command in COMMANDS.values() for p in command.params for flag in p.opts}
    assert {flag for flag in flags if flag.startswith("--") and flag not in manual} == set()
    readme = (REPOSITORY / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/capture.md", "docs/reading.md", "docs/loader.md", "docs/producers.md"],
)
def test_the_python_runs(page, tmp_path, monkeypatch):
    model = save_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=30)
    data = save_rows(tmp_path / "chats.jsonl", conversations(4))
    monkeypatch.chdir(tmp_path)
    speccache.capture(model=model, data=data, out="cache")
    names = {}
    for block in code_blocks(page, "python"):
        exec(block, names)
    assert "speccache" in names


def test_every_file_that_the_architecture_page_names_exists():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w./-]+(?:\.py|\.md|\.txt|\.toml|/))`", text)
    roots = [REPOSITORY / folder for folder in ("", "speccache", "producers", "consumers")]
    assert "reading/shard.py" in named
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []
