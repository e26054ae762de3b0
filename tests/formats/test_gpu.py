"""The conversions that compute on a GPU where there is one."""

import pytest
import torch
from safetensors.torch import load_file

import speccache
from tests.support.models import conversations, save_model, save_rows

pytestmark = pytest.mark.cuda


def test_an_export_has_the_probabilities_that_a_cpu_gives(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", dtype=torch.float32)
    data = save_rows(tmp_path / "rows.jsonl", conversations(3))
    cache = tmp_path / "cache"
    speccache.capture(model=model, data=data, out=cache, layers="0,1,2", device="cpu")
    speccache.convert(cache, tmp_path / "gpu", to="automodel-eagle3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    speccache.convert(cache, tmp_path / "cpu", to="automodel-eagle3")
    files = list((tmp_path / "cpu").glob("*.safetensors"))
    assert len(files) > 1
    for file in files:
        found = load_file(tmp_path / "gpu" / file.name)
        torch.testing.assert_close(found, load_file(file), atol=1e-2, rtol=0)
