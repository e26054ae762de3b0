"""What speculative decoding would accept, from cached responses and without the target.

A draft never changes what the target writes. Given a response, the token drafted for one of its
positions was accepted with the chance min(1, q / p), where q and p are the draft's and the target's
probabilities of the response's token. When greedy that is 0 or 1, and the counts are exactly those
of real decoding. When sampling they are its expectation.

That holds only for text that the target sampled under the same policy. For other text, the chance
is estimated as the overlap of the two distributions at each of the text's positions.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.nn import functional

from speccache import Dataset, UsageError
from speccache_draft.model import Batch, DraftModel
from speccache_objectives import real_vocab_size
from speccache_topk import Policy

GREEDY = Policy(1, temperature=0)
_CHUNK_ROWS = 512
#: The number of verify steps that accept at least 0, 1, 2, ... drafted tokens.
Counts = NDArray[np.float64]


class Replay:
    """Counts the verify steps of `draft` on samples of `dataset`, which has the fields for that.

    Args:
        policy: By default the one that generated the cache, or that of its top-k, or greedy.
        fields: More fields for `dataset`.
        target_logits: To use in place of the cache's own head, which would be another copy.
    """

    def __init__(
        self,
        draft: DraftModel,
        cache: Dataset,
        policy: Policy | None = None,
        *,
        fields: Iterable[str] = (),
        target_logits: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        manifest = cache.manifest
        # In a copy of a merged cache, `generate` is a list if only some of the text was generated.
        generated = {
            _as_policy(plan.identity) if plan.identity.get("generate") is True else None
            for plan in manifest.plans
        }
        own = generated.pop() if len(generated) == 1 else None
        topk = manifest.field("topk_logprobs")
        stored = topk and _as_policy({**topk.attributes, "top_k": topk.shape[0]})
        has_logits = manifest.head and any(
            f.name.startswith("last_hidden") for f in manifest.fields
        )
        default = own if own and (has_logits or own == GREEDY) else stored
        self.policy = policy = _normalized(policy or default or GREEDY)
        self.is_exact = policy == own
        self._draft, self._vocab_size = draft, real_vocab_size(manifest)
        self._target_logits = target_logits or cache.logits
        #: The field that gives the target's distribution, unless its greedy text does.
        self._source: str | None
        if self.is_exact and policy == GREEDY:
            self._source = None
        elif policy == stored or (topk and policy == GREEDY):
            self._source = "topk"
        elif has_logits:
            self._source = "last_hidden"
        else:
            raise UsageError(
                "The cache does not hold the target's distribution under these sampling settings. "
                "Give those of its top-k, or capture with `last` among --fields."
            )
        aux = "aux_hidden" if draft.target_layers else None
        needed = dict.fromkeys(name for name in (aux, self._source, *fields) if name)
        self.dataset = cache.select(list(needed), draft.target_layers or None)

    @torch.no_grad()
    def count(self, sample: Batch, max_new_tokens: int | None = None) -> Counts:
        """Sum over a sample's responses, each replayed as far as `max_new_tokens`."""
        counts = np.zeros(1 + self._draft.draft_tokens)
        for start, stop in responses(sample["loss_mask"]):
            # A response's first token comes from the prefill, so the first step starts there.
            last = min(stop, start + (max_new_tokens or stop)) - 1
            if last > start:
                anchors = torch.arange(start, last, device=sample["input_ids"].device)
                chances = self._chances({k: v[:stop] for k, v in sample.items()}, anchors)
                counts += _count_steps(chances)
        return counts

    def _chances(self, sample: Batch, anchors: Tensor) -> Tensor:
        """[anchors, slots]: the chance that a slot is accepted, if those before it were."""
        draft, ids, chances = self._draft, sample["input_ids"], []
        chunks = anchors.split(max(1, _CHUNK_ROWS // draft.draft_tokens))
        ahead = 1 + torch.arange(draft.draft_tokens, device=ids.device)
        drafted = draft.teacher_force(ids, sample.get("aux_hidden", torch.empty(0)), chunks)
        for chunk, (logits, is_drafted) in zip(chunks, drafted, strict=True):
            wanted = chunk[:, None] + ahead
            positions = wanted.clamp(max=len(ids) - 1).flatten()
            q = self._distributions(logits.flatten(0, 1), draft.token_ids())
            tokens = ids[positions, None]
            if self._source is None:
                chance = q.gather(1, tokens)
            else:
                rows, spread = (positions - 1).unique(return_inverse=True)
                p = self._target_distributions(sample, rows)
                if self.is_exact:
                    # Rounding can leave a sampled token just outside the target's top-k.
                    chance = (q.gather(1, tokens) / p[spread[:, None], tokens]).nan_to_num(0)
                else:
                    chance = torch.minimum(q, p[spread]).sum(1)
            chances.append(chance.clamp(max=1).view_as(wanted) * (wanted < len(ids)) * is_drafted)
        return torch.cat(chances)

    def _target_distributions(self, sample: Batch, rows: Tensor) -> Tensor:
        if self._source == "last_hidden":
            logits = self._target_logits(sample["last_hidden"][rows])[:, : self._vocab_size]
            return self._distributions(logits, torch.arange(logits.shape[1], device=rows.device))
        # A row's best token is first, which is all that greedy decoding keeps.
        kept = slice(self.policy.top_k)
        ids, logprobs = sample["topk_ids"][rows, kept], sample["topk_logprobs"][rows, kept]
        return self._softmax(ids.long(), logprobs)

    def _distributions(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        policy, token_ids = self.policy, token_ids.to(logits.device)
        if policy.top_k is None and policy.top_p == 1:  # `rows` would sort the whole vocabulary.
            ids, values = token_ids.expand_as(logits), logits.float() / policy.temperature
        else:
            columns, values = policy.rows(logits)
            ids = token_ids[columns]
        return self._softmax(ids, values)

    def _softmax(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Return distributions over the target's tokens, given the logits of those in `ids`."""
        probabilities = logits.float().softmax(-1)
        if probabilities.isnan().any():
            raise UsageError(
                "The draft's or the target's logits hold NaN or Inf. Give --dtype fp32, or run "
                "`speccache validate` on the cache."
            )
        size = max(self._vocab_size, int(ids.max()) + 1)
        dense = probabilities.new_zeros(len(ids), size).scatter_add(1, ids, probabilities)
        return dense[:, : self._vocab_size]


def responses(loss_mask: Tensor) -> list[tuple[int, int]]:
    """Return the start and stop of each run of supervised tokens. Nothing predicts token 0."""
    edges = functional.pad(loss_mask[1:].int(), (1, 1)).diff().nonzero() + 1
    return [(start, stop) for start, stop in edges.view(-1, 2).tolist()]


def summarize(counts: Counts) -> dict[str, Any]:
    steps = float(counts[0])
    shares = counts[1:] / (steps or 1)
    return {
        "accept_length": 1 + float(shares.sum()),
        "acceptance_by_position": shares.tolist(),
        "verify_steps": steps,
    }


def _count_steps(chances: Tensor) -> Counts:
    at_least = np.pad(
        chances.cpu().double().numpy().cumprod(1), [(0, 0), (1, 0)], constant_values=1
    )
    exactly = -np.diff(at_least, append=0)
    # The chance that a step starts at each anchor.
    starts = np.zeros(sum(at_least.shape))
    starts[0] = 1
    for anchor, row in enumerate(exactly):
        starts[anchor + 1 : anchor + 1 + len(row)] += starts[anchor] * row
    counts: Counts = starts[: len(at_least)] @ at_least
    return counts


def _as_policy(recorded: Mapping[str, Any]) -> Policy | None:
    """Raw top-k records no temperature, and a copy of a merged cache may record several."""
    try:
        values = {name: recorded[name] for name in vars(GREEDY)}
        return _normalized(TypeAdapter(Policy).validate_python(values))
    except (KeyError, ValidationError):
        return None


def _normalized(policy: Policy) -> Policy:
    return GREEDY if policy.temperature == 0 or policy.top_k == 1 else policy
