"""Capture a Llama's greedy answers in one pass, for studies that a CPU could not otherwise afford.

`capture --generate` runs every token twice, so that its states do not depend on the decoding. This
keeps the states of the decoding itself, which differ from those only by rounding.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import speccache
from speccache.plugin import Completion
from speccache_forward.producer import ForwardProducer

#: The samples of a shard decode together, and a few hundred rows keep a matrix product efficient.
SHARD_TOKENS = 24_000


def capture(**given: Any) -> speccache.Manifest:
    """Take the arguments of `speccache.capture`, with `generate` at a temperature of 0."""
    job = speccache.Capture(speccache.CaptureSettings(**given))
    settings = job.settings
    model = transformers.LlamaForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    with speccache.Writer(
        settings.out, job.source, job.recipe, shard_tokens=SHARD_TOKENS
    ) as writer:
        if writer.needs_head:
            writer.write_head(ForwardProducer(settings).read_head())
        for batch in writer.batches():
            answers = _complete(model, batch, settings.layers, writer.plan.tokenizer.eos_ids)
            for prompt, answer in zip(batch, answers, strict=True):
                writer.write(prompt, answer)
    return writer.manifest


@torch.no_grad()
def _complete(
    model: Any, prompts: Sequence[speccache.Prompt], layers: Sequence[int], stop_ids: Sequence[int]
) -> Iterator[Completion]:
    config, count = model.config, len(prompts)
    ids = torch.zeros(count, max(prompt.planned_length for prompt in prompts), dtype=torch.long)
    states = torch.zeros(*ids.shape, len(layers) + 1, config.hidden_size)
    heads = config.num_key_value_heads
    memory = torch.zeros(config.num_hidden_layers, 2, count, heads, ids.shape[1], config.head_dim)

    def run(rows: slice, positions: torch.Tensor) -> None:
        """Compute `states` and `memory` at [rows, positions]. Earlier positions must be there."""
        numbers, end = torch.arange(count)[rows, None], int(positions.max()) + 1
        hidden, kept = model.model.embed_tokens(ids[numbers, positions]), []
        rotation = model.model.rotary_emb(hidden, positions)
        visible = torch.arange(end) <= positions[:, None, :, None]
        # A group's query heads become more queries of one head, so the keys are never repeated.
        visible = visible.repeat(1, 1, config.num_attention_heads // heads, 1)
        for number, (layer, (keys, values)) in enumerate(
            zip(model.model.layers, memory, strict=True)
        ):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            query, key, value = (
                project(normed).unflatten(2, (-1, config.head_dim))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            query, key = apply_rotary_pos_emb(query, key, *rotation, unsqueeze_dim=2)
            keys[numbers, :, positions], values[numbers, :, positions] = key, value
            grouped = query.transpose(1, 2).reshape(len(query), heads, -1, config.head_dim)
            mixed = functional.scaled_dot_product_attention(
                grouped, keys[rows, :, :end], values[rows, :, :end], visible
            )
            mixed = mixed.reshape(query.transpose(1, 2).shape).transpose(1, 2).flatten(2)
            hidden = hidden + attention.o_proj(mixed)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            if number in layers:
                kept.append(hidden)
        states[numbers, positions] = torch.stack([*kept, model.model.norm(hidden)], 2)

    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)] = torch.from_numpy(prompt.input_ids.astype("int64"))
    lengths = torch.tensor(list(map(len, prompts)))
    is_shared = (ids == ids[0]).all(0)[: lengths.min() - 1]
    shared = int(is_shared.cumprod(0).sum())
    if shared:
        run(slice(1), torch.arange(shared)[None])
        states[1:, :shared] = states[0, :shared]
        memory[:, :, 1:, :, :shared] = memory[:, :, :1, :, :shared]
    for row in range(0, count, 8):  # Decoding overwrites what the padding leaves.
        group = lengths[row : row + 8]
        run(slice(row, row + 8), torch.arange(shared, int(group.max())).expand(len(group), -1))
    everyone, steps = torch.arange(count), min(prompt.max_new_tokens for prompt in prompts)
    for step in range(steps):
        ahead = lengths + step
        ids[everyone, ahead] = model.lm_head(states[everyone, ahead - 1, -1]).argmax(1)
        run(slice(None), ahead[:, None])
    for row, start in enumerate(lengths.tolist()):
        answer = ids[row, start : start + steps].tolist()
        stop = next((number + 1 for number, token in enumerate(answer) if token in stop_ids), None)
        kept = states[row, : start + (stop or steps)]
        values = {"aux_hidden": kept[:, :-1], "last_hidden": kept[:, -1]}
        yield Completion(answer[:stop], "stop" if stop else "length", values)
