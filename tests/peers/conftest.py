"""These tests run in the peers' environment, on caches that ours captured."""

import os
import subprocess

import pytest
import torch

from tests.support.caches import REPOSITORY
from tests.support.models import conversations, save_model, save_rows


@pytest.fixture(scope="session")
def our_python():
    if "SPECCACHE_TEST_PYTHON" not in os.environ:
        pytest.skip("needs the peers' environment: run `make test-peers`")
    return os.environ["SPECCACHE_TEST_PYTHON"]


@pytest.fixture(scope="session")
def model(our_python, tmp_path_factory):
    # SpecForge's EAGLE-3 reads only sharded checkpoints.
    return save_model(
        tmp_path_factory.mktemp("model"), "qwen3", shard_size="100KB", num_hidden_layers=8
    )


@pytest.fixture(scope="session")
def capture(our_python, model, tmp_path_factory):
    def run(*flags):
        folder = tmp_path_factory.mktemp("capture")
        data = save_rows(folder / "rows.jsonl", conversations(12))
        command = [our_python, "-m", "speccache", "capture", "--model", model, "--data", data]
        command += ["--out", folder / "cache", "--layers", "1,3,4", "--shard-tokens", "200", *flags]
        subprocess.run(command, check=True, cwd=REPOSITORY)
        return folder / "cache"

    return run


@pytest.fixture(scope="session")
def cache(capture):
    return capture("--fields", "aux,last,prenorm,topk", "--top-k", "8", "--top-p", "0.9")


@pytest.fixture(scope="session")
def float32_cache(capture):
    """Trainers compute in float32 on a CPU."""
    return capture("--fields", "aux,last,prenorm", "--dtype", "float32")


@pytest.fixture(scope="session")
def other_model(our_python, tmp_path_factory):
    """The same config as `model`, with other weights."""
    return save_model(tmp_path_factory.mktemp("other"), "qwen3", seed=1, num_hidden_layers=8)


@pytest.fixture(autouse=True)
def own_process_group():
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    # Trainers leave their rendezvous in the environment.
    os.environ.clear()
    os.environ.update(environment)
