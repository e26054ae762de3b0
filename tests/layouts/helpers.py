"""A cache that serves every layout, and comparing a trainer's batches."""

import torch

import speccache
from speccache import Field
from speccache.plugin import PromptSource, TargetInfo, TokenizerInfo
from tests.support.caches import (
    VOCABULARY,
    WIDTH,
    hidden,
    make_head,
    make_prompts,
    make_values,
    same_bits,
)

PAD = 7
TARGET = TargetInfo(model_type="toy", num_layers=12, hidden_size=WIDTH, vocab_size=VOCABULARY)
TOKENIZER = TokenizerInfo(size=VOCABULARY, pad_id=PAD, eos_ids=(3,))


def prenorm(dtype="bfloat16", width=WIDTH):
    return [Field(name="last_hidden_prenorm", dtype=dtype, shape=(width,))]


def policy(k=3, kind="policy"):
    attributes = {"kind": kind} | ({"temperature": 1.0, "top_p": 1.0} if kind == "policy" else {})
    return [
        Field(name="topk_ids", dtype="uint16", shape=(k,)),
        Field(name="topk_logprobs", dtype="float32", shape=(k,), attributes=attributes),
    ]


def routes(dtype="int8", shape=(3, 2), **attributes):
    return [Field(name="routed_experts", dtype=dtype, shape=shape, attributes=attributes)]


def every_field(dtype="bfloat16", layers=(1, 5, 8)):
    return hidden(dtype, layers) + prenorm(dtype) + policy() + routes(num_experts=64)


class Source(PromptSource):
    def __init__(self, prompts, tokenizer):
        self.prompts, self.tokenizer = prompts, tokenizer

    def identify(self, pinned):
        return {}

    def read(self, reporter):
        return iter(self.prompts)


def write(folder, prompts, fields, values, head=None, target=TARGET, tokenizer=TOKENIZER):
    recipe = speccache.Recipe(fields, {}, target=target, head_bytes=1000 * bool(head))
    with speccache.Writer(folder, Source(prompts, tokenizer), recipe) as writer:
        if writer.needs_head:
            writer.write_head(head)
        for batch in writer.batches():
            for prompt in batch:
                writer.write(prompt, values(fields, prompt))
    return folder


def write_random(folder, lengths, fields=None, **options):
    options.setdefault("head", make_head())
    return write(folder, make_prompts(lengths), fields or every_field(), make_values, **options)


def flatten(batch, prefix=""):
    flat = {}
    for name, value in batch.items():
        nested = isinstance(value, dict)
        flat |= flatten(value, f"{name}/") if nested else {prefix + name: value}
    return flat


def differing(batch, expected):
    """Return the keys whose presence, type, dtype, shape or bits differ."""
    batch, expected = flatten(batch), flatten(expected)

    def same(one, other):
        if type(one) is not type(other):
            return False
        return same_bits(one, other) if isinstance(one, torch.Tensor) else one == other

    return sorted(
        name for name in batch | expected if not same(batch.get(name), expected.get(name))
    )
