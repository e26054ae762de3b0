"""How the golden caches were made. The tests write these values again, into other folders."""

import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import speccache
from spec.golden import values
from speccache import Field, Prompt
from speccache.plugin import HeadInfo, Norm, PromptSource, Reject, TargetInfo, TokenizerInfo


def every_field(width: tuple[int], layers: Sequence[object]) -> list[Field]:
    top_k = (values.TOP_K,)
    return [
        Field.model_validate(
            {"name": "aux_hidden", "dtype": "bfloat16", "shape": width, "layers": layers}
        ),
        Field(name="last_hidden", dtype="bfloat16", shape=width),
        Field(name="last_hidden_prenorm", dtype="bfloat16", shape=width),
        Field(name="topk_ids", dtype="uint16", shape=top_k),
        Field(
            name="topk_logprobs",
            dtype="float16",
            shape=top_k,
            attributes={"kind": "raw", "rows": "all"},
        ),
        Field(
            name="routed_experts",
            dtype="int8",
            shape=(2, 2),
            attributes={"num_experts": values.EXPERTS, "moe_layers": [1, 2]},
        ),
        Field(
            name="reward",
            dtype="float32",
            attributes={"discount": 0.9, "scale": 2.0, "by": "ä\n"},
        ),
    ]


def write(folder: str | Path) -> speccache.Manifest:
    recipe = speccache.Recipe(
        fields=every_field((values.WIDTH,), values.LAYERS),
        identity={"engine": "formula"},
        target=TargetInfo(
            model_type="formula",
            num_layers=3,
            hidden_size=values.WIDTH,
            vocab_size=values.VOCABULARY,
        ),
        head_bytes=1000,
    )
    samples = {name: values.sample(number) for number, (name, _, _) in enumerate(values.SAMPLES)}
    entries: list[Prompt | Reject] = [
        Prompt(name, samples[name]["input_ids"], samples[name]["loss_mask"], source=source)
        for name, source, _ in values.SAMPLES
    ]
    entries[1:1] = [Reject(id="bad row", reason="no answer", file="data.jsonl", line=2)]
    entries.append(Prompt("lost", samples["first"]["input_ids"], samples["first"]["loss_mask"]))
    norm = Norm(kind="rms", epsilon=1e-6, weight_offset=1)
    info = HeadInfo(num_logits=values.VOCABULARY - 2, norm=norm, logit_divisor=2, soft_cap=30)
    tensors = {name: torch.from_numpy(w).bfloat16() for name, w in values.weights().items()}

    with speccache.Writer(folder, entries, recipe, shard_tokens=6, max_reject_rate=0.5) as writer:
        writer.write_head(speccache.Head.from_tensors(info, tensors))
        for batch in writer.batches():
            for prompt in batch:
                if prompt.id == "lost":
                    writer.reject(prompt, "the engine gave no reply")
                    continue
                computed = {field.name: samples[prompt.id][field.name] for field in recipe.fields}
                computed["aux_hidden"] = computed["aux_hidden"][:, :2]
                writer.write(
                    prompt, computed, {"finish_reason": "stop"} if prompt.id == "first" else {}
                )
    return writer.manifest


def write_coded(folder: str | Path, codec: str) -> speccache.Manifest:
    fields = every_field((values.CODED_WIDTH,), values.CODED_LAYERS)
    make = values.draft_sample if codec == values.DRAFT_CODEC else values.coded_sample
    samples = {name: make(n) for n, (name, _, _) in enumerate(values.CODED_SAMPLES)}
    prompts = [
        Prompt(name, samples[name]["input_ids"], samples[name]["loss_mask"], source=source)
        for name, source, _ in values.CODED_SAMPLES
    ]
    recipe = speccache.Recipe(fields, {"engine": "formula"})
    with speccache.Writer(folder, prompts, recipe, codec=codec) as writer:
        for batch in writer.batches():
            for prompt in batch:
                computed = {field.name: samples[prompt.id][field.name] for field in fields}
                writer.write(prompt, computed | {"aux_hidden": computed["aux_hidden"][:, :-1]})
    return writer.manifest


def _merged_recipe(dtype: str) -> speccache.Recipe:
    hidden = {"dtype": dtype, "shape": (values.MERGED_WIDTH,)}
    streams = {"streams": 4, "reduction": "mean"}
    policy = {"kind": "policy", "temperature": 0.7, "top_p": 0.9, "rows": "supervised"}
    fields: dict[str, dict[str, Any]] = {
        "aux_hidden": {**hidden, "layers": (1, 0), "attributes": streams}
    }
    if dtype == "float16":
        fields["last_hidden_prenorm"] = hidden
        fields["grid"] = {"dtype": "float32", "shape": (3, 2), "layers": (5, -1)}
        fields |= {f"of_{name}": {"dtype": name} for name in values.EXTREMES}
    else:
        fields["last_hidden"] = hidden
        fields["topk_ids"] = {"dtype": "uint32", "shape": (2,)}
        fields["topk_logprobs"] = {"dtype": "float32", "shape": (2,), "attributes": policy}
        fields["routed_experts"] = {"dtype": "int16", "shape": (1, 2)}
    has_head = dtype == "float16"
    target = TargetInfo(
        model_type="formula",
        num_layers=3,
        hidden_size=values.MERGED_WIDTH,
        vocab_size=values.VOCABULARY if has_head else values.MERGED_VOCABULARY,
        context_length=64,
    )
    return speccache.Recipe(
        fields=[Field(name=name, **members) for name, members in fields.items()],
        identity={"engine": "formula"},
        origin={"model": "formula"},
        target=target,
        target_config='{"model_type": "formula"}' if has_head else None,
        head_bytes=1000 * has_head,
    )


class _Source(PromptSource):
    tokenizer = TokenizerInfo(size=values.VOCABULARY, bos_id=0, eos_ids=(1, 2))

    def __init__(self, entries: list[Prompt | Reject]) -> None:
        self._entries = entries

    def identify(self, pinned: object) -> dict[str, Any]:
        return {}

    def read(self, reporter: object) -> Iterator[Prompt | Reject]:
        return iter(self._entries)

    def tokenizer_json(self) -> str:
        vocabulary = {f"t{number}": number for number in range(values.VOCABULARY)}
        return json.dumps({"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "t0"}})


def _write_part(folder: Path, dtype: str, codec: str) -> None:
    first = 2 * values.MERGED_CODECS.index(codec)
    samples = {f"s{n}": values.merged_sample(dtype, n) for n in (first, first + 1)}
    entries: list[Prompt | Reject] = [
        Prompt(name, sample.pop("input_ids"), sample.pop("loss_mask"), source=codec)
        for name, sample in samples.items()
    ]
    if codec == "int8":
        # Too long to share a shard, so it leaves an empty one.
        entries.append(Prompt("lost", np.ones(40, np.int64), np.ones(40, np.bool_)))
        entries.append(Reject(id="bad row", reason="no answer"))
    norm = Norm(kind="layer", epsilon=1e-5, round_before_weight=True)
    info = HeadInfo(num_logits=values.VOCABULARY, norm=norm, hidden_divisor=4, logit_multiplier=3)
    tensors = {name: torch.from_numpy(w) for name, w in values.merged_weights().items()}
    tensors["embedding.weight"] = tensors["embedding.weight"].half()
    prompts, recipe = _Source(entries) if dtype == "float16" else entries, _merged_recipe(dtype)
    with speccache.Writer(
        folder, prompts, recipe, codec=codec, shard_tokens=40, max_reject_rate=1
    ) as writer:
        if writer.needs_head:
            writer.write_head(speccache.Head.from_tensors(info, tensors))
        for prompt in itertools.chain.from_iterable(writer.batches()):
            if prompt.id == "lost":
                writer.reject(prompt, "the engine gave no reply", "after three tries")
            else:
                writer.write(prompt, samples[prompt.id])


def write_merged(folder: str | Path, dtype: str) -> speccache.Manifest:
    with tempfile.TemporaryDirectory() as scratch:
        parts = [Path(scratch, codec) for codec in values.MERGED_CODECS]
        for part in parts:
            _write_part(part, dtype, part.name)
        return speccache.merge(parts, folder, allow=["codec"], copy=True).manifest
