"""What a capture should hold, from transformers and the template alone."""

import functools

import torch

from tests.support.models import (
    TOKENIZER_SIZE,
    conversations,
    load_model,
    make_tokenizer,
    routers_choices,
)

K, TEMPERATURE, NEW_TOKENS = 5, 0.8, 6
HIDDEN = ("aux_hidden", "last_hidden", "last_hidden_prenorm")
#: Of a row. Another row, or another layer, is off by about 1.
ROUNDING = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 0.001}
CODEC_ERROR = {"raw": 0, "lossless": 0, "int8": 0.05, "compact": 0.05}

_tokenizer = functools.cache(make_tokenizer)
_model = functools.cache(load_model)


def make_rows(part):
    """Rows with a shared prefix, two turns, more than a chunk of tokens, and one to reject."""
    rows = conversations(6, seed=part)
    for row in rows[1:4]:
        row["messages"][0]["content"] = "the same words open three " + row["messages"][0]["content"]
    rows[0]["messages"] += rows[5]["messages"]
    rows[4]["messages"][0]["content"] += " cache layer" * 22
    rows.insert(2, {"messages": [{"role": "assistant"}]})
    return [row | {"id": f"part{part}-{number}"} for number, row in enumerate(rows)]


def tokens_of(messages, generated):
    """With `generated`, the last answer gives way to those tokens."""
    ids, mask = [], []
    for message in messages:
        role, *text = _tokenizer().encode(f"<{message['role']}>{message['content']}<end>")
        is_answer = message["role"] == "assistant"
        if generated is not None:
            is_answer = message is messages[-1]
            text = generated if is_answer else text
        ids += [role, *text]
        mask += [False] + [is_answer] * len(text)
    return {"input_ids": torch.tensor(ids), "loss_mask": torch.tensor(mask)}


@torch.no_grad()
def forward(folder, dtype, ids):
    """Return each layer's output by its number, the states around the norm, logits and routes."""
    model, found = _model(folder, dtype), {}
    modules = {-1: model.model.embed_tokens, "final": model.model.norm}
    hooks = [
        module.register_forward_hook(lambda m, i, out, name=name: found.update({name: out[0]}))
        for name, module in (modules | dict(enumerate(model.model.layers))).items()
    ]
    found["logits"] = model(ids[None]).logits[0].float()
    for hook in hooks:
        hook.remove()
    found["last_hidden"] = found["final"]
    found["last_hidden_prenorm"] = found[len(model.model.layers) - 1]
    if "moe" in model.config.model_type:
        found["routed_experts"] = routers_choices(model, ids)
    return found


def assert_near(found, wanted, limit):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    gap = (found.float() - wanted.float()).norm(dim=-1)
    assert (gap <= limit * wanted.float().norm(dim=-1)).all()


def assert_true(sample, truth, layers, kind, limit):
    """Hold a sample against `forward`. `limit` is the error that its codec may add."""
    rounding = ROUNDING[truth["final"].dtype]
    if layers:
        truth = truth | {"aux_hidden": torch.stack([truth[layer] for layer in layers], 1)}
    for name in sample.keys() & HIDDEN:
        assert_near(sample[name], truth[name], rounding + limit)
    if "routed_experts" in sample:
        # Rounding may turn a near tie.
        assert (sample["routed_experts"] == truth["routed_experts"]).float().mean() > 0.95
    if "topk_ids" in sample:
        stored = sample["topk_logprobs"][:, 0].isfinite()
        rows = sample["loss_mask"].roll(-1) if kind == "policy" else torch.ones_like(stored)
        assert torch.equal(stored, rows)
        logits = truth["logits"][stored, :TOKENIZER_SIZE]
        best = logits.topk(K).values
        wanted = (best / TEMPERATURE).log_softmax(1)
        if kind == "raw":
            wanted = best - logits.logsumexp(1, keepdim=True)
        close = functools.partial(torch.testing.assert_close, rtol=0, atol=3 * rounding)
        close(logits.gather(1, sample["topk_ids"][stored]), best)
        # A log-probability is one logit less others, over the temperature: their errors add up.
        gaps = (sample["topk_logprobs"][stored] - wanted).abs()
        assert gaps.quantile(0.9) <= 3 * rounding and gaps.max() <= 2 * 3 * rounding / TEMPERATURE
