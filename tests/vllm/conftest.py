import contextlib
import dataclasses
from pathlib import Path

import pytest
import torch

import speccache
from tests.sglang.drafts import DRAFTED_TOKEN, save_stubborn_draft
from tests.support.models import conversations, save_model, save_rows
from tests.vllm.servers import Server, serve

API_KEY = "key-that-must-never-show"
LAYERS = (5, -1, 0, 3)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prompts are cut into chunks, and several are admitted into a KV cache that cannot hold them all.
CRAMPED = (
    "--max-num-batched-tokens 256 --long-prefill-token-threshold 32 "
    "--no-scheduler-reserve-full-isl --num-gpu-blocks-override 16"
)


@dataclasses.dataclass
class Stage:
    folder: Path
    dense: Path
    moe: Path
    data: Path
    spool: Path

    def start(self, name, more="", port=None, **settings):
        """Run the command that the dry run prints."""
        settings = speccache.CaptureSettings(
            data=self.data,
            out="unused",
            engine="vllm",
            engine_options={"cpu": True, "spool": str(self.spool)},
            dry_run=True,
            **settings,
        )
        command = f"{speccache.Capture(settings).server_command} {more}"
        return Server(command, self.folder / f"{name}.log", port=port, VLLM_API_KEY=API_KEY)


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm", numbered=False)
    return Stage(
        folder,
        save_model(folder / "qwen3", "qwen3", torch.float32, num_hidden_layers=8),
        save_model(folder / "qwen3-moe", "qwen3_moe", torch.float32, num_hidden_layers=8),
        save_rows(folder / "rows.jsonl", conversations(12)),
        folder / "spool",
    )


@pytest.fixture(scope="session")
def servers(stage):
    """Starts a server by name, once."""
    everything = {"fields": "aux,last,topk,routes", "generate": True, "max_length": 200}
    makers = {
        "dense": lambda: stage.start("dense", model=stage.dense, layers=(7, *LAYERS)),
        "moe": lambda: stage.start("moe", CRAMPED, model=stage.moe, layers=LAYERS, **everything),
        "speculative": lambda: serve(
            stage.dense,
            stage.folder / "speculative.log",
            speculative={
                "method": "eagle3",
                "model": save_stubborn_draft(stage.folder / "draft", DRAFTED_TOKEN),
                "num_speculative_tokens": 3,
            },
        ),
    }
    started = {}

    def get(name):
        # A start keeps one core busy for half a minute, so the two that capture start together.
        for each in {name} if name == "speculative" else {"dense", "moe"}:
            if each not in started:
                started[each] = running.enter_context(makers[each]())
        return started[name]

    with contextlib.ExitStack() as running:
        yield get


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    monkeypatch.setattr("speccache_server.pool._FIRST_PAUSE_SECONDS", 0.01)
