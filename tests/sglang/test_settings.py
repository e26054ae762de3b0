"""What is refused, and what is printed, before any server is asked."""

import json
import shlex
import socket

import pytest

from tests.sglang.conftest import API_KEY
from tests.support.caches import REPOSITORY
from tests.support.commands import run, run_json
from tests.support.models import conversations, save_model, save_rows


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    model, data = save_model(folder / "my model"), save_rows(folder / "r.jsonl", conversations(2))
    return ["capture", "--model", model, "--data", data, "--out", folder / "cache"]


@pytest.fixture
def silent_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def words_of(report):
    return shlex.split(report["server_command"].replace("\\\n", ""))


def after(words, flag, count=1):
    return " ".join(words[words.index(flag) + 1 :][:count])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--fsdp 2", "--fsdp means nothing"),
        ("--ep 2", "--ep means nothing"),
        ("--stream-layers", "--stream-layers means nothing"),
        ("--generate --sampling-seed 0", "--sampling-seed means nothing"),
        ("--device cpu", "--device only says where"),
        ("--fields prenorm", "Leave prenorm out"),
        ("--layers 0,3", "Choose --layers from 0 to 2"),
        ("--layers -1,1", "Choose --layers from 0 to 2"),
        ("--engine-option pack=false", "This engine takes: concurrency"),
        ("--fields topk --engine-option store_head=false", "needs the head"),
        ("--url localhost:30000", "bare address"),
        ("--url http://127.0.0.1:99999", "bare address"),
        (f"--url me:{API_KEY}@127.0.0.1:1", "SGLANG_API_KEY"),
        (f"--url http://127.0.0.1:1/?{API_KEY}", "SGLANG_API_KEY"),
        (f"--url http://me:{API_KEY}@127.0.0.1:1", "holds credentials"),
        ("--url http://127.0.0.1:1 --url http://127.0.0.1:1/v1", "one server twice"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, more, message):
    output = run(*flags, "--engine", "sglang", "--dry-run", *more.split(), code=2).output
    assert message in output and API_KEY not in output


def test_a_url_and_the_engine_go_together(flags, silent_url):
    assert "needs --url" in run(*flags, "--engine", "sglang", code=2).output
    assert "Add --engine sglang" in run(*flags, "--url", silent_url, code=2).output


def test_the_dry_run_prints_the_command_with_no_server_there(flags, silent_url):
    flags = [*flags, "--engine", "sglang", "--url", silent_url]
    report = run_json(*flags, "--dry-run")
    words = words_of(report)
    assert report["go"] and report["layers"] == [0, 1, 2]
    assert report["server_command"] in run(*flags, "--dry-run").stdout
    assert after(words, "--model-path") == str(flags[2])
    assert silent_url.endswith(f":{after(words, '--port')}")
    assert (
        json.loads(after(words, "--forward-hooks"))[0]["hook_factory"] == "speccache_hook:make_hook"
    )
    assert after(words, "--api-key") == "$SGLANG_API_KEY"
    assert words[0] == f"PYTHONPATH={REPOSITORY}/producers/speccache_sglang/server"

    output = run(*flags, code=2).output
    assert "cannot be reached" in output and report["server_command"] in output
    assert not flags[6].exists()


def test_a_benchmark_names_a_server_that_is_not_there(flags, silent_url):
    output = run("benchmark", "--url", silent_url, "--data", flags[4], code=2).output
    assert f"{silent_url} cannot be reached" in output


def test_a_family_whose_layer_numbers_are_unknown_is_not_guessed(flags, tmp_path):
    flags = [*flags, "--engine", "sglang", "--dry-run", "--model"]
    unknown = save_model(tmp_path / "olmo", "olmo2")
    assert "aux_method=DFLASH" in run(*flags, unknown, code=2).output
    assert "--enable-return-hidden-states" in words_of(
        run_json(*flags, unknown, "--fields", "last")
    )
    assert run_json(*flags, unknown, "--engine-option", "aux_method=EAGLE3")["go"]
    glm = save_model(tmp_path / "glm", "glm_moe_dsa")
    result = run(*flags, glm, "--engine-option", "aux_method=EAGLE3", code=2)
    assert "does not give layer i as the output of layer i" in result.output


def test_the_glm_example_asks_for_eight_gpus(flags, tmp_path, silent_url):
    sizes = {"num_hidden_layers": 78, "max_position_embeddings": 8192, "moe_intermediate_size": 2}
    config = save_model(tmp_path, "glm_moe_dsa", **sizes) / "config.json"
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | fp8))
    example = REPOSITORY / "examples" / "configs" / "glm-5.2-fp8-sglang.yaml"
    report = run_json(
        *flags, "--config", example, "--dry-run", "--model", tmp_path, "--url", silent_url
    )
    words = words_of(report)
    assert report["go"] and after(words, "--tp-size") == "8"
    assert after(words, "--speculative-algorithm") == "DFLASH"
    assert after(words, "--return-aux-hidden-state-layer-ids", 5) == "1 20 38 56 75"
