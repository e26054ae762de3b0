"""`convert --model` adds the head that a capture stores, and needs no layer for it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache_forward import producer
from tests.support.caches import same_bits
from tests.support.models import ARCHITECTURES, conversations, save_model, save_rows


def capture_and_export(folder, architecture):
    """Return the target, its capture's head, and an export that has lost that head."""
    model = save_model(folder / "model", architecture)
    data = save_rows(folder / "rows.jsonl", conversations(1))
    speccache.capture(model=model, data=data, out=folder / "ours", fields="last")
    speccache.convert(folder / "ours", folder / "theirs", to="modelopt")
    return model, speccache.Dataset(folder / "ours").head, folder / "theirs"


def assert_converts_with(head, source, model):
    speccache.convert(source, source.with_name("back"), model=model)
    found = speccache.Dataset(source.with_name("back")).head
    assert found.info == head.info and found.tensors().keys() == head.tensors().keys()
    assert all(same_bits(tensor, head.tensors()[name]) for name, tensor in found.tensors().items())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_head_is_a_captures_and_no_layer_is_run(architecture, tmp_path):
    model, head, theirs = capture_and_export(tmp_path, architecture)
    weights = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    in_layers = [t for name, t in weights.items() if ".0." in name and t.is_floating_point()]
    assert in_layers
    for tensor in in_layers:
        tensor.fill_(torch.nan)
    (model / "model.safetensors").unlink()
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert_converts_with(head, theirs, model)


def test_a_family_whose_layers_cannot_be_skipped_is_streamed(tmp_path, monkeypatch):
    model, head, theirs = capture_and_export(tmp_path, "gemma2")
    without_norm = speccache.Head(
        head.info.model_copy(update={"norm": None}), head.embedding, head.weight
    )
    monkeypatch.setattr(producer, "read_head", lambda target: without_norm)
    assert_converts_with(head, theirs, model)
