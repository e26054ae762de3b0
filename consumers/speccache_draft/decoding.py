"""Speculative decoding of one prompt: draft, verify in one forward, roll the KV cache back."""

import inspect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from speccache import UsageError
from speccache_draft.model import DraftModel, Layer
from speccache_topk import Policy


class Continuation:
    """A transformers model, and its KV cache of one text."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = transformers.DynamicCache(config=model.config)
        # Sliding windows would otherwise drop what a rollback needs.
        self._cache.activate_past_recording()
        # transformers has renamed it, and code that comes with a model may not have.
        known = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in known else "past_key_values"
        self.length = 0

    def read(self, tokens: Tensor, rows: int) -> Tensor:
        """Add tokens to the text, and return the logits of the last `rows`."""
        self.length += len(tokens)
        cache = {self._cache_argument: self._cache, "use_cache": True}
        logits: Tensor = self._model(input_ids=tokens[None], logits_to_keep=rows, **cache).logits
        return logits[0, -rows:]

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens."""
        if not self.length:
            return
        if not self._cache.is_croppable:
            raise UsageError(
                f"transformers cannot roll back the state of {type(self._model).__name__}. "
                "Serve the draft, and measure it with `speccache benchmark`."
            )
        self._cache.crop(min(0, length - self.length))
        self.length = min(length, self.length)


class DecodingTarget:
    """The target, with hooks that record a draft's hidden states as a cache defines them."""

    def __init__(self, model: Any, layers: Sequence[nn.Module], wanted: Sequence[Layer]) -> None:
        self.model = model
        self._states = [torch.empty(0)] * len(wanted)
        for slot, number in enumerate(wanted):
            keep = partial(self._keep, slot)
            if number == "final":
                model.get_decoder().register_forward_hook(keep)
            elif number == -1:
                layers[0].register_forward_pre_hook(partial(self._keep_input, slot))
            else:
                layers[number].register_forward_hook(keep)

    def aux(self) -> Tensor:
        """The last forward's states, [T, layers, H]."""
        return torch.stack(self._states, 1) if self._states else torch.empty(0)

    def _keep_input(self, slot: int, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._keep(slot, module, args, args)

    def _keep(self, slot: int, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        state = (output if isinstance(output, Tensor) else output[0])[0]
        # Parallel residual streams count as their mean.
        self._states[slot] = state.mean(1) if state.dim() == 3 else state.clone()


class Verifier:
    """Draws and accepts under one policy. At temperature 0 each distribution is a single token."""

    def __init__(self, policy: Policy, vocab_size: int, generator: torch.Generator) -> None:
        self._policy, self._vocab_size, self._generator = policy, vocab_size, generator
        #: What each token drafted since the last `verify` was drawn from.
        self._drafted_from: list[Tensor] = []

    def draft(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        self._drafted_from.append(self._distributions(logits[None], token_ids)[0])
        return self._draw(self._drafted_from[-1])

    def verify(self, drafted: Sequence[Tensor], logits: Tensor) -> list[Tensor]:
        """Return the accepted tokens and one more, together distributed as the target's own.

        `logits` are the target's: a row for each drafted token, and one for the next.
        """
        target = self._distributions(logits, None)
        drafted_from, self._drafted_from = self._drafted_from, []
        for number, (token, q) in enumerate(zip(drafted, drafted_from, strict=True)):
            p = target[number]
            if torch.rand(1, generator=self._generator, device=p.device) * q[token] >= p[token]:
                excess = (p - q).clamp(min=0)
                # Rounding alone can reject a token, and leave no excess.
                return [*drafted[:number], self._draw(excess if excess.any() else p)]
        return [*drafted, self._draw(target[-1])]

    def _distributions(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        ids, logprobs = self._policy.rows(logits)
        if logprobs.isnan().any():
            raise UsageError(
                f"The {'target' if token_ids is None else 'draft'}'s logits hold NaN or Inf. "
                "Give --dtype fp32, or check its weights."
            )
        ids = ids if token_ids is None else token_ids[ids]
        return logprobs.new_zeros(len(ids), self._vocab_size).scatter(1, ids, logprobs.exp())

    def _draw(self, weights: Tensor) -> Tensor:
        (support,) = weights.nonzero(as_tuple=True)
        return support[torch.multinomial(weights[support], 1, generator=self._generator)]


@dataclass(frozen=True)
class DecodedAnswer:
    token_ids: list[int]
    #: For each verify step, how many drafted tokens were accepted.
    accepted: list[int]


@torch.inference_mode()
def speculate(
    target: DecodingTarget,
    draft: DraftModel,
    verifier: Verifier,
    prompt: Tensor,
    *,
    draft_tokens: int,
    max_new_tokens: int,
    stop_ids: Collection[int],
) -> DecodedAnswer:
    text, accepted = Continuation(target.model), list[int]()
    draft.reset()
    new = verifier.verify([], text.read(prompt, rows=1))
    tokens, aux = torch.cat([prompt, *new]), target.aux()
    while int(new[-1]) not in stop_ids and len(tokens) < len(prompt) + max_new_tokens:
        text.rewind(len(tokens) - 1)
        drafted = list(itertools.islice(draft.propose(tokens, aux, verifier.draft), draft_tokens))
        logits = text.read(torch.cat([tokens[-1:], *drafted]), rows=len(drafted) + 1)
        new = verifier.verify(drafted, logits)
        stop = next((n for n, token in enumerate(new) if int(token) in stop_ids), len(new))
        accepted.append(min(len(new) - 1, stop + 1))
        new = new[: stop + 1]
        tokens, aux = torch.cat([tokens, *new]), target.aux()[: len(new)]
    return DecodedAnswer(tokens[len(prompt) :][:max_new_tokens].tolist(), accepted)
