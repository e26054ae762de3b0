"""What speculative decoding would accept, from the target's cached answers and without the target.

A draft never changes what the target writes. Given an answer, the token drafted for one of its
positions was accepted with the chance min(1, q / p), where q and p are the draft's and the target's
probabilities of the answer's token. When greedy that is 0 or 1, and the counts are exactly those of
`speccache evaluate`. When sampling they are its expectation.
"""

import torch
from torch import Tensor
from torch.nn import functional

import speccache
from speccache_draft.dflash import DFlash
from speccache_draft.dspark import DSpark
from speccache_draft.eagle3 import Eagle3
from speccache_draft.model import DraftModel
from speccache_topk import Policy

Sample = dict[str, Tensor]


@torch.inference_mode()
def replay(
    draft: DraftModel, answers: speccache.Dataset, policy: Policy, max_new_tokens: int
) -> list[list[float]]:
    """For each answer, count the verify steps that accept at least 0, 1, 2, ... drafted tokens.

    The last step drafts past `max_new_tokens`, so the answers need `draft_tokens` more than that.
    """
    if draft.target_layers:
        answers = answers.select(layers=draft.target_layers)
    return [_count_steps(_chances(draft, sample, policy, max_new_tokens)) for sample in answers]


def _chances(draft: DraftModel, sample: Sample, policy: Policy, max_new_tokens: int) -> Tensor:
    """[anchors, slots]: the chance that a slot is accepted, if those before it were."""
    ids = sample["input_ids"]
    anchors = sample["loss_mask"].nonzero()[:max_new_tokens][:-1]
    if not len(anchors):
        return torch.zeros(0, draft.draft_tokens)
    positions = anchors + 1 + torch.arange(draft.draft_tokens)
    exists, positions = positions < len(ids), positions.clamp(max=len(ids) - 1).flatten()
    if isinstance(draft, DSpark):
        logits = draft.logits(*draft(ids[None], sample["aux_hidden"][None], anchors.T))
    elif isinstance(draft, DFlash):
        logits = draft.lm_head(draft(ids[None], sample["aux_hidden"][None], anchors.T))
    elif isinstance(draft, Eagle3):
        logits = draft.lm_head(draft(ids[None], sample["aux_hidden"][None])[0, anchors[:, 0] - 1])
    else:
        logits = draft(ids[None])[0, positions - 1, :, : len(draft.tokenizer)]
    columns, logprobs = policy.rows(logits.flatten(0, -2))
    token_ids = draft.token_ids()[columns] if draft.target_layers else columns
    chances = _probability(ids[positions], token_ids, logprobs)
    if policy.temperature:
        rows = (sample[name][positions - 1] for name in ("topk_ids", "topk_logprobs"))
        chances /= _probability(ids[positions], *rows)
    return chances.clamp(max=1).view_as(exists) * exists


def _probability(tokens: Tensor, token_ids: Tensor, logprobs: Tensor) -> Tensor:
    return (logprobs.exp() * (token_ids == tokens[:, None])).sum(-1)


def _count_steps(chances: Tensor) -> list[float]:
    at_least = functional.pad(chances.double().cumprod(1), (1, 0), value=1)
    exactly = at_least - functional.pad(at_least[:, 1:], (0, 1))
    # The chance that a step starts at each anchor.
    starts = at_least.new_zeros(sum(at_least.shape))
    starts[0] = 1
    for anchor, row in enumerate(exactly):
        starts[anchor + 1 : anchor + 1 + len(row)] += starts[anchor] * row
    return (starts[: len(at_least)] @ at_least).tolist()


def count_accepted(accepted: list[int], draft_tokens: int) -> list[int]:
    """The same counts, of one of the `answers` that `evaluate` reports."""
    return [sum(count >= least for count in accepted) for least in range(draft_tokens + 1)]
