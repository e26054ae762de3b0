"""Generates responses with the target, a batch at a time, with a KV cache."""

import inspect
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from speccache import CaptureError, CaptureSettings, Prompt, UsageError
from speccache.plugin import Completion, Reject
from speccache_forward.forwards import Forwards
from speccache_forward.recording import Values
from speccache_forward.target import Target
from speccache_topk import Sampler

_TOPK = ("topk_ids", "topk_logprobs")


def check_generation(settings: CaptureSettings, target: Target) -> None:
    if settings.stream_layers:
        raise UsageError(
            "--generate with --stream-layers would read every weight for each new token. "
            "Use --fsdp, or generate the answers elsewhere."
        )
    switch = target.rope_switch()
    if switch and (settings.max_length or target.info.context_length or 0) > switch:
        raise UsageError(
            f"This model changes its RoPE past {switch:,} tokens, which would spoil the KV cache "
            f"of an answer that gets there. With --generate, give --max-length {switch}."
        )


def batch_budget(target: Target) -> int:
    # Llama 4 scales its attention by a token's place in the cache, where padding would count.
    depends_on_padding = getattr(target.config.get_text_config(), "attn_temperature_tuning", False)
    return 0 if depends_on_padding else target.options.decode_tokens


def cut_batches(prompts: Sequence[Prompt], budget: int) -> Iterator[list[Prompt]]:
    """Group prompts so that the KV cache, padding included, holds at most `budget` tokens."""
    group: list[Prompt] = []
    longest = most_new = 0
    for prompt in prompts:
        longest, most_new = max(longest, len(prompt)), max(most_new, prompt.max_new_tokens)
        if group and (len(group) + 1) * (longest + most_new) > budget:
            yield group
            group, longest, most_new = [], len(prompt), prompt.max_new_tokens
        group.append(prompt)
    yield group


def complete(
    forwards: Forwards, sampler: Sampler, prompts: Sequence[Prompt], stop_ids: Collection[int]
) -> Iterator[Completion | Reject]:
    answers = sampler.generate(prompts, _Decoder(forwards, prompts), stop_ids, forwards.scorer)
    wholes = [
        np.concatenate([p.input_ids, a.token_ids])
        for p, a in zip(prompts, answers, strict=True)
        if a
    ]
    computed = _values(forwards, wholes)
    for prompt, answer in zip(prompts, answers, strict=True):
        if answer is None:
            yield Reject(id=prompt.id, reason="NaN or Inf logits while generating")
            continue
        values = next(computed)
        if answer.rows is not None:
            drawn = slice(len(prompt) - 1, -1)
            # Copies, since the Writer may have taken the whole forward's tensors already.
            values |= {name: values[name].clone() for name in _TOPK}
            values["topk_ids"][drawn], values["topk_logprobs"][drawn] = answer.rows
        yield Completion(answer.token_ids, answer.finish_reason, values)


def needs_whole_forward(forwards: Forwards) -> bool:
    scorer = forwards.scorer
    return scorer is None or scorer.all_rows or set(forwards.field_names) != set(_TOPK)


def _values(forwards: Forwards, wholes: Sequence[NDArray[np.integer]]) -> Iterator[Values]:
    """Give each finished sample an ordinary forward, unless its drawn rows are all it needs."""
    if not needs_whole_forward(forwards):
        scorer = forwards.scorer
        assert scorer is not None
        return (
            dict(zip(_TOPK, scorer.empty(len(ids), forwards.device), strict=True)) for ids in wholes
        )
    return forwards.values([Prompt("", ids, np.zeros(len(ids), np.bool_)) for ids in wholes])


class _Decoder:
    """Call it with None for the prompts' logits, and then with each step's tokens."""

    def __init__(self, forwards: Forwards, batch: Sequence[Prompt]) -> None:
        self._runner = runner = forwards.runner
        self._to_logits = forwards.logits
        prompts = [torch.from_numpy(prompt.input_ids) for prompt in batch]
        last_positions = [prompt.planned_length - 1 for prompt in batch]
        width = max(map(len, prompts))
        padded = [functional.pad(ids, (width - len(ids), 0)) for ids in prompts]
        self._ids = torch.stack(padded).to(forwards.device)
        starts = self._ids.new_tensor([width - len(ids) for ids in prompts])
        self._mask = (torch.arange(width, device=starts.device) >= starts[:, None]).long()
        self._positions = (self._mask.cumsum(1) - 1).clamp_min(0)
        self._last_positions = self._ids.new_tensor(last_positions)[:, None]
        self._cache = None
        # transformers has renamed it, and code that comes with a model may not have.
        known = inspect.signature(runner.model.forward).parameters
        self._cache_argument = "cache" if "cache" in known else "past_key_values"

    def __call__(self, tokens: torch.Tensor | None) -> torch.Tensor:
        if tokens is not None:
            self._ids = tokens[:, None]
            self._mask = functional.pad(self._mask, (0, 1), value=1)
            # A finished row stays in the batch, and its position must stay in range.
            self._positions = torch.minimum(self._positions[:, -1:] + 1, self._last_positions)
        state, self._cache = self._runner.final_state(
            input_ids=self._ids,
            attention_mask=self._mask,
            position_ids=self._positions,
            use_cache=True,
            **{self._cache_argument: self._cache},
        )
        if self._cache is None:
            raise CaptureError(
                f"{type(self._runner.model).__name__} returns no KV cache, so this engine cannot "
                "generate with it. Generate the answers elsewhere, and leave out --generate."
            )
        return self._to_logits(state[:, -1])
