"""Holding a cache from a server against one from transformers."""

import torch

import speccache
from tests.support.models import save_rows


def row_errors(values, truth):
    return (values.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1)


def assert_agree(cache, reference):
    """Every field of `cache`, in float32."""
    ours, theirs = speccache.Dataset(cache), speccache.Dataset(reference)
    assert len(ours) == len(theirs) > 0
    for field in ours.manifest.fields:
        assert field == theirs.manifest.field(field.name)
    for sample, truth in zip(ours, theirs, strict=True):
        for name, values in sample.items():
            if name == "topk_logprobs":
                torch.testing.assert_close(values, truth[name], rtol=1e-5, atol=5e-5)
            elif values.is_floating_point():
                assert row_errors(values, truth[name]).max() < 1e-5, name
            else:
                assert torch.equal(values, truth[name]), name


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def save_tokens(path, samples):
    rows = [{"input_ids": ids, "loss_mask": [0, *[1] * (len(ids) - 1)]} for ids in samples]
    return save_rows(path, rows)
