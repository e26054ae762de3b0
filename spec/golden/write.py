"""Write a cache with the golden values: `python -m spec.golden.write FOLDER [CODEC]`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import speccache
from spec.golden import values
from speccache import Field, Prompt
from speccache.plugin import HeadInfo, Norm, Reject, TargetInfo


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
    samples = {name: values.coded_sample(n) for n, (name, _, _) in enumerate(values.CODED_SAMPLES)}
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


if __name__ == "__main__":
    print((write_coded(*sys.argv[1:3]) if sys.argv[2:] else write(sys.argv[1])).digest)
