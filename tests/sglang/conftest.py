import contextlib
import dataclasses
from pathlib import Path

import pytest
import torch

import speccache
from tests.sglang.drafts import DRAFTED_TOKEN, save_stubborn_draft
from tests.sglang.servers import Server, serve
from tests.support.models import conversations, save_model, save_rows

API_KEY = "key-that-must-never-show"
LAYERS = (5, 0, 3)
START_TOGETHER = ({"dense", "speculative"}, {"moe", "chunked"})
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass
class Stage:
    folder: Path
    dense: Path
    moe: Path
    data: Path
    spool: Path


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang", numbered=False)
    return Stage(
        folder,
        save_model(folder / "qwen3", "qwen3", torch.float32, num_hidden_layers=8),
        save_model(
            folder / "qwen3-moe",
            "qwen3_moe",
            torch.float32,
            num_hidden_layers=8,
            mlp_only_layers=[],
        ),
        save_rows(folder / "rows.jsonl", conversations(24)),
        folder / "spool",
    )


@pytest.fixture(scope="session")
def servers(stage):
    """Starts a server by name, once. A capturing one runs the command that the dry run prints."""

    def printed(name, more="", options=None, environment=None, **settings):
        options = {"cpu": True, "spool": str(stage.spool), **(options or {})}
        settings = speccache.CaptureSettings(
            data=stage.data,
            out="unused",
            engine="sglang",
            engine_options=options,
            dry_run=True,
            **settings,
        )
        command = f"{speccache.Capture(settings).server_command} {more}"
        return Server(command, stage.folder / f"{name}.log", **environment or {})

    makers = {
        "dense": lambda: printed("dense", f"--api-key {API_KEY}", model=stage.dense, layers=LAYERS),
        "moe": lambda: printed("moe", model=stage.moe, layers=LAYERS, fields="aux,last,routes"),
        # Its other flags are those of someone who started it by hand.
        "chunked": lambda: printed(
            "chunked",
            "--chunked-prefill-size 32 --speculative-algorithm EAGLE3 "
            "--return-aux-hidden-state-layer-ids 5 0 6 3",
            {"transport": "files"},
            {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"},
            model=stage.dense,
            layers=LAYERS,
            max_length=200,
        ),
        "smol": lambda: printed("smol", model=SMOL, layers=(1, 14, 26), max_length=512),
        "speculative": lambda: serve(
            stage.dense,
            stage.folder / "speculative.log",
            draft=save_stubborn_draft(stage.folder / "draft", DRAFTED_TOKEN),
        ),
    }
    started = {}

    def get(*names):
        # A start keeps one core busy for half a minute, so these pairs start together.
        pairs = [pair for pair in START_TOGETHER if pair & set(names)]
        for name in set(names).union(*pairs) - started.keys():
            started[name] = running.enter_context(makers[name]())
        return [started[name] for name in names]

    with contextlib.ExitStack() as running:
        yield get


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", API_KEY)
    monkeypatch.setattr("speccache_server.pool._FIRST_PAUSE_SECONDS", 0.01)
