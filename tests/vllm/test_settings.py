"""What is refused, and what is printed, before any server is asked."""

import json

import pytest

from tests.sglang.test_settings import after, silent_url, words_of  # noqa: F401
from tests.support.caches import REPOSITORY
from tests.support.commands import run, run_json
from tests.support.models import conversations, save_model, save_rows
from tests.vllm.conftest import API_KEY

LONG_ROPE = {"original_max_position_embeddings": 128, "short_factor": [1.0] * 4}
MODELS = {
    "llama": {},
    "olmo2": {"model_type": "olmo2"},
    "glm": {"model_type": "glm_moe_dsa"},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "longrope": {
        "rope_parameters": {"rope_type": "longrope", "long_factor": [2.0] * 4, **LONG_ROPE}
    },
}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    for name, config in MODELS.items():
        save_model(folder / f"my {name}", **config)
    data = save_rows(folder / "rows.jsonl", conversations(2))
    common = ["capture", "--engine", "vllm", "--dry-run", "--data", data, "--out", folder / "cache"]
    return lambda model: [*common, "--model", folder / f"my {model}"]


@pytest.mark.parametrize(
    ("model", "more", "message", "remedy"),
    [
        ("llama", "--fsdp 2", "--fsdp means nothing to --engine vllm", ""),
        ("olmo2", "", "olmo2 has not been checked", "--engine-option allow_untested_model=true"),
        ("glm", "--fields last", "does not give the state before the final norm", "--fields aux"),
        ("glm", "--fields aux --layers 3", "neither layer 3", "--fields aux --layers 2"),
        ("glm", "--fields aux --layers -1", "Leave -1 out", None),
        ("glm", "--fields aux --engine-option tp_size=8", "before they are summed", None),
        ("glm", "--fields aux --dtype fp16", "Give --dtype bf16", None),
        ("dynamic", "", "dynamic RoPE", None),
        ("longrope", "--max-length 128", "Give --max-length 127", "--max-length 127"),
    ],
)
def test_states_that_vllm_would_get_wrong_are_refused(flags, model, more, message, remedy):
    assert message in run(*flags(model), *more.split(), code=2).output
    if remedy is not None:
        assert run_json(*flags(model), *remedy.split())["server_command"]


def test_the_dry_run_prints_the_command_with_no_server_there(flags, silent_url):  # noqa: F811
    more = ["--url", silent_url, "--layers", "2,0", "--engine-option", "tp_size=4"]
    report = run_json(*flags("llama"), *more)
    words = words_of(report)
    assert report["go"] and API_KEY not in json.dumps(report)
    assert words[0] == f"PYTHONPATH={REPOSITORY}/producers/speccache_vllm/server"
    assert after(words, "vllm", 2) == f"serve {flags('llama')[-1]}"
    assert silent_url == f"http://{after(words, '--host')}:{after(words, '--port')}"
    extraction = json.loads(after(words, "--speculative-config"))["draft_model_config"]
    assert extraction["hf_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
    assert after(words, "--tensor-parallel-size") == "4"
    assert after(words, "--kv-cache-dtype") == "bfloat16"
    assert after(words, "--max-model-len") == "513"
