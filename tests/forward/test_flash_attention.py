"""Packs under FlashAttention, through transformers' own dispatch to a stand-in for the kernel."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from transformers import modeling_flash_attention_utils as dispatch
from transformers.integrations import flash_attention

from speccache_forward import internals
from speccache_forward.packed_families import find_separation
from speccache_forward.prefixes import Pack
from speccache_forward.recording import Recorder
from speccache_forward.runner import Runner
from tests.families.tiny import tiny_config


def attend(query, key, value, **unused):
    heads_first = (states.transpose(1, 2) for states in (query, key, value))
    mixed = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2)


def attend_varlen(query, key, value, cu_seqlens_q, **unused):
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([attend(*(s[None, a:b] for s in (query, key, value)))[0] for a, b in spans])


@torch.no_grad()
@pytest.mark.parametrize("is_remote_code", [False, True])
def test_each_packed_sample_equals_its_own_forward(monkeypatch, is_remote_code):
    kernels = (attend, attend_varlen, None, None, None), (lambda **unused: {}, None)
    monkeypatch.setattr(dispatch, "lazy_import_flash_attention", lambda *unused: kernels)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *unused: None)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama")).float().eval()
    samples = [np.random.default_rng(n).integers(4, 250, n) for n in (30, 1, 17, 9)]
    expected = [model.model(torch.tensor(ids)[None]).last_hidden_state[0] for ids in samples]

    internals.set_attention_kernel(model.config, "flash_attention_2")
    if is_remote_code:
        forward = model.forward

        # Code for an older transformers has no **kwargs.
        def older_forward(
            input_ids, position_ids, use_cache, output_attentions, output_hidden_states, return_dict
        ):
            return forward(input_ids, position_ids=position_ids, use_cache=use_cache)

        model.forward = older_forward
    target = SimpleNamespace(
        config=model.config,
        dtype=torch.bfloat16,
        options=SimpleNamespace(pack=True, packing=2),
        runs_remote_code=is_remote_code,
        rope_switch=lambda: None,
    )
    separation = find_separation(model, target)
    recorder = Recorder(Runner(model), [], None, separation, torch.device("cpu"), 2)
    found = recorder.record(Pack.of(samples, shares=recorder.shares))["last_hidden"]
    torch.testing.assert_close(found, torch.cat(expected))
