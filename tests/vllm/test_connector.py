"""What the connector says of a server's files and flags, with stand-ins for vLLM's modules."""

import hashlib
import json
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from speccache_vllm.launch import SERVER_FILES

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
MODULES = (
    "vllm",
    f"{CONNECTORS}.base",
    f"{CONNECTORS}.example_hidden_states_connector",
    "vllm.model_executor.model_loader.weight_utils",
    "vllm.transformers_utils.repo_utils",
    "vllm.v1.request",
)


@pytest.fixture
def connector(monkeypatch):
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, MagicMock(ExampleHiddenStatesConnector=object))
    return runpy.run_path(str(SERVER_FILES / "speccache_connector.py"))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "part.safetensors", "consolidated.safetensors"):
        (folder / name).write_text(name)
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def hashes(connector, folder, monkeypatch):
    """The server starts once the folder is written."""
    started = max(path.stat().st_ctime for path in (folder, *folder.iterdir()))
    monkeypatch.setattr("psutil.Process.create_time", lambda _: started)
    # A file system's clock is coarse, so wait for its next tick.
    while (clock := folder.with_name("clock")).touch() or clock.stat().st_ctime <= started:
        pass
    return lambda path, load_format="safetensors": connector["_weight_hashes"](
        SimpleNamespace(model=str(path)), SimpleNamespace(load_format=load_format)
    )


@pytest.mark.parametrize(
    ("load_format", "loaded"),
    [("safetensors", "part.safetensors"), ("auto", "consolidated.safetensors")],
)
def test_the_files_that_vllm_loads_are_hashed(hashes, folder, load_format, loaded):
    assert hashes(folder, load_format) == {loaded: hashlib.sha256(loaded.encode()).hexdigest()}


@pytest.mark.parametrize("name", ["part.safetensors", "config.json"])
def test_a_file_that_is_saved_while_the_server_starts_is_refused(hashes, folder, name):
    (folder / name).write_text("fine-tuned")
    with pytest.raises(ValueError, match=f"{name} has changed since the server started"):
        hashes(folder)


def test_a_link_that_is_moved_while_the_server_starts_is_refused(hashes, folder):
    (link := folder.with_name("latest")).symlink_to(folder)
    with pytest.raises(ValueError, match="latest has changed since the server started"):
        hashes(link)


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("model_config", "quantization_config", {"linear": "fp8_per_tensor"}),
        ("parallel_config", "worker_extension_cls", "trainer.WeightUpdates"),
    ],
)
def test_a_flag_that_alters_a_quantised_checkpoint_is_harmful(connector, section, name, value):
    config, flag = MagicMock(), f"--{name.replace('_', '-')}"
    config.model_config.configure_mock(quantization="mxfp4", disable_sliding_window=False)
    config.parallel_config = MagicMock(pipeline_parallel_size=1, prefill_context_parallel_size=1)
    for given in (None, value):
        setattr(getattr(config, section), name, given)
        flags = connector["_harmful_flags"](config)
        assert not flags["--quantization"] and flags[flag] == given
