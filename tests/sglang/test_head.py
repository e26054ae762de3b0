"""The head that is read from a checkpoint's files, against the model that transformers loads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache_forward import StoredTarget, read_head
from speccache_forward.checkpoint import Checkpoint
from tests.support.models import ARCHITECTURES, load_model, save_model


def head_of(folder):
    return read_head(
        StoredTarget(speccache.CaptureSettings(model=folder, data="unused", out="unused"))
    )


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_head_needs_no_file_of_a_layer(tmp_path, monkeypatch, model_type):
    folder = save_model(tmp_path, model_type, torch.float32, shard_size="40KB")
    model, seen = load_model(folder), []
    getattr(model, "model", model.base_model).register_forward_hook(
        lambda _, __, output: seen.append(output[0])
    )
    with torch.no_grad():
        logits = model(torch.arange(5, 12)[None]).logits
    fetch, fetched = Checkpoint.local_file_of, []
    monkeypatch.setattr(
        Checkpoint, "local_file_of", lambda self, name: fetched.append(name) or fetch(self, name)
    )

    head = head_of(folder)

    torch.testing.assert_close(head.logits(seen[0]), logits)
    assert torch.equal(head.embedding, model.get_input_embeddings().weight)
    assert head.info.norm is not None
    assert fetched and not [name for name in fetched if ".layers." in name or ".h." in name]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.norm.weight", None, "lacks its norm"),
        ("lm_head.weight", None, "lacks its embedding or LM head"),
        ("lm_head.weight", lambda tensor: tensor[:-1], "in another shape"),
        ("lm_head.weight", lambda tensor: tensor.to(torch.float8_e4m3fn), "is quantised"),
    ],
)
def test_a_head_that_is_not_whole_is_refused(tmp_path, name, edit, message):
    file = save_model(tmp_path) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    removed = tensors.pop(name)
    save_file(tensors | ({name: edit(removed)} if edit else {}), file)
    with pytest.raises(speccache.UsageError, match=message):
        head_of(tmp_path)


def test_layers_may_be_quantised_in_any_way(tmp_path):
    file = save_model(tmp_path) / "config.json"
    plain = head_of(tmp_path)
    quantised = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | quantised))
    assert torch.equal(head_of(tmp_path).weight, plain.weight)
