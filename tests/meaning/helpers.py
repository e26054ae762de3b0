"""Caches whose bytes are sound and whose meaning is not."""

import torch

import speccache
from speccache import Field, Prompt
from speccache.plugin import HeadInfo, Norm, PromptSource, TargetInfo

ALL_FIELDS = "aux,last,prenorm,topk"


class _Source(PromptSource):
    def __init__(self, prompts, tokenizer, tokenizer_json=None):
        self.prompts, self.tokenizer, self._json = prompts, tokenizer, tokenizer_json

    def identify(self, pinned):
        return {}

    def read(self, reporter):
        return iter(self.prompts)

    def tokenizer_json(self):
        return self._json


def write(
    folder, samples, fields, target, head=None, *, identity=None, tokenizer=(None,), **options
):
    prompts = [
        Prompt(
            sample.get("id", f"s{n}"),
            sample["input_ids"].numpy(),
            sample["loss_mask"].numpy(),
            source=sample.get("source", ""),
        )
        for n, sample in enumerate(samples)
    ]
    rejects = options.pop("rejects", [])
    values = {prompt.id: sample for prompt, sample in zip(prompts, samples, strict=True)}
    recipe = speccache.Recipe(fields, identity or {}, target=target, head_bytes=int(bool(head)))
    with speccache.Writer(folder, _Source(prompts + rejects, *tokenizer), recipe, **options) as w:
        if head:
            w.write_head(head)
        for batch in w.batches():
            for prompt in batch:
                w.write(prompt, {field.name: values[prompt.id][field.name] for field in fields})
    return folder


def rewrite(cache, folder, each=None, *, whole=None, fields=None, head="same", **options):
    """Copy a cache, after `each` has changed every sample in place, or `whole` their list.

    `fields` gives, by name, what to change of a field, or None to leave it out.
    """
    dataset = speccache.Dataset(cache)
    manifest, samples, changes = dataset.manifest, list(dataset), fields or {}
    for sample in samples if each else ():
        each(sample)
    if whole:
        whole(samples)
    stored = [
        field.model_copy(update=changes.get(field.name, {}))
        for field in manifest.fields[2:]
        if changes.get(field.name, {}) is not None
    ]
    identity = {name: manifest.plans[0].identity.get(name) for name in ("weights", "config")}
    head = dataset.head if head == "same" else head
    tokenizer = manifest.tokenizer, dataset.tokenizer_json
    return write(
        folder,
        samples,
        stored,
        manifest.target,
        head,
        identity=identity,
        tokenizer=tokenizer,
        **options,
    )


def without(*names):
    return dict.fromkeys(names)


NO_TOPK = without("topk_ids", "topk_logprobs")


def shift(by, *names):
    """Row t gets what was in row t + by."""

    def each(sample):
        for name in names:
            sample[name] = sample[name].roll(-by, 0)

    return each


def causes(cache, **options):
    return [problem.cause for problem in speccache.validate(cache, **options).problems]


def write_oracle(folder, *, kind="raw", count=16, length=80):
    """A cache like a trained target's: a state points at the next token, and a little at others."""
    random, vocabulary, width = torch.Generator().manual_seed(0), 500, 64
    weight = (torch.randn(vocabulary, width, generator=random) / 5).bfloat16()
    gain = (1 + torch.randn(width, generator=random) / 4).bfloat16()
    info = HeadInfo(num_logits=vocabulary, norm=Norm(kind="rms", epsilon=1e-6))
    head = speccache.Head(info, weight, weight, norm_weight=gain)
    samples = []
    for _ in range(count):
        ids = torch.randint(vocabulary, (length + 2,), generator=random)
        rows = weight[ids].float()
        state = rows[1:-1] + 0.3 * (rows[2:] + rows[:-2])
        state = 40 * (state + torch.randn(length, width, generator=random) * 0.3)
        last = (state / state.square().mean(-1, keepdim=True).sqrt() * gain).bfloat16()
        best = (last.float() @ weight.float().T).log_softmax(-1).topk(20)
        samples.append(
            {
                "input_ids": ids[:length],
                "loss_mask": torch.arange(length) >= 10,
                "last_hidden_prenorm": state,
                "last_hidden": last,
                "topk_ids": best.indices,
                "topk_logprobs": best.values if kind == "raw" else best.values.log_softmax(-1),
            }
        )
    attributes = {"kind": kind, "rows": "all"} | ({"temperature": 1.0} if kind != "raw" else {})
    fields = [
        Field(name="last_hidden", dtype="bfloat16", shape=(width,)),
        Field(name="last_hidden_prenorm", dtype="bfloat16", shape=(width,)),
        Field(name="topk_ids", dtype="uint16", shape=(20,)),
        Field(name="topk_logprobs", dtype="float16", shape=(20,), attributes=attributes),
    ]
    target = TargetInfo(model_type="oracle", num_layers=2, hidden_size=width, vocab_size=vocabulary)
    return write(folder, samples, fields, target, head)
