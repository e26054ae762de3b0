"""What each draft may see, what its loss is, and that it drafts as it was trained."""

import itertools
import math

import pytest
import torch

import speccache
from speccache_draft.blocks import draw_anchors

ANCHOR = 20


def drafted_logits(algorithm, draft, ids, aux):
    """From the training forward: the logits for the three tokens after ANCHOR."""
    # The other anchors' blocks hold later tokens, which must not leak either.
    anchors = torch.tensor([[ANCHOR + 1, ANCHOR, ANCHOR + 2]])
    if algorithm == "dspark":
        return draft.logits(*draft(ids[None], aux[None], anchors))[0, 1]
    if algorithm == "dflash":
        return draft.lm_head(draft(ids[None], aux[None], anchors))[0, 1]
    if algorithm == "eagle3":
        return draft.lm_head(draft(ids[None], aux[None]))[0, ANCHOR - 1]
    return draft(ids[None])[0, ANCHOR : ANCHOR + 3, 0, :260]


@torch.no_grad()
def test_no_position_sees_the_token_that_it_predicts(space, algorithm):
    draft, _, dataset = space.create(algorithm)
    ids, aux = dataset[0]["input_ids"], dataset[0]["aux_hidden"]
    before = drafted_logits(algorithm, draft, ids, aux)

    def changes(slot, first_token, first_state):
        other_ids, other_aux = ids.clone(), aux.clone()
        other_ids[first_token:] = (ids[first_token:] + 1) % 260
        other_aux[first_state:] = -aux[first_state:]
        after = drafted_logits(algorithm, draft, other_ids, other_aux)
        return (after[slot] - before[slot]).abs().max() > 1e-5

    for slot in range(3):
        predicted = ANCHOR + 1 + slot
        # When drafting, the target has not yet read the anchor.
        assert not changes(slot, first_token=predicted, first_state=ANCHOR)
        # A DFlash slot sees no drafted token, but only the anchor.
        sees_previous = algorithm != "dflash" or slot == 0
        assert changes(slot, first_token=predicted - 1, first_state=ANCHOR) == sees_previous
        assert changes(slot, first_token=ANCHOR, first_state=ANCHOR)
        assert changes(slot, predicted, first_state=ANCHOR - 1) == (algorithm != "external")


@torch.no_grad()
def test_drafting_with_a_kv_cache_gives_the_logits_of_training(space, algorithm):
    draft, _, dataset = space.create(algorithm)
    ids, aux = dataset[0]["input_ids"], dataset[0]["aux_hidden"]
    draft.reset()
    # Steps that accept all three tokens, none, and one.
    for start, anchor, accepted in [(0, 13, 3), (13, 17, 0), (17, 18, 1), (18, ANCHOR, 3)]:
        right = ids[anchor + 1 : anchor + 4]
        tokens, seen = iter(torch.cat([right[:accepted], (right[accepted:] + 1) % 260])), []

        def draw(logits, token_ids, tokens=tokens, seen=seen):
            seen.append(logits)
            return next(tokens)[None]

        list(itertools.islice(draft.propose(ids[: anchor + 1], aux[start:anchor], draw), 3))
    expected = drafted_logits(algorithm, draft, ids, aux)
    torch.testing.assert_close(torch.stack(seen), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_dsparks_loss_is_its_formula(space):
    draft, objective, dataset = space.create("dspark", num_anchors=1000)
    samples = [dataset[0], dataset[1]]
    # A second answer starts within a block of the first.
    samples[0]["loss_mask"][int(samples[0]["loss_mask"].nonzero()[0]) + 3] = False
    total = weights = 0
    for sample in samples:
        ids, mask = sample["input_ids"], sample["loss_mask"]
        teacher = dataset.logits(sample["last_hidden"])[:, :260].softmax(-1)
        for anchor in mask.nonzero()[:, 0].tolist():
            inputs = draft(ids[None], sample["aux_hidden"][None], torch.tensor([[anchor]]))
            sure = draft.confidence_head(torch.cat(inputs, -1)).sigmoid().flatten()
            for slot, q in enumerate(draft.logits(*inputs)[0, 0].softmax(-1)):
                if (place := anchor + 1 + slot) >= len(ids) or not mask[place]:
                    break
                l1 = (q - teacher[place - 1]).abs().sum()
                confidence = -(1 - l1 / 2) * sure[slot].log() - l1 / 2 * (1 - sure[slot]).log()
                total += math.exp(-slot / 4) * (-0.1 * q[ids[place]].log() + 0.9 * l1 + confidence)
                weights += math.exp(-slot / 4)
    torch.manual_seed(0)
    loss = draft.loss(speccache.collate(samples), objective)
    assert loss.weight.item() == pytest.approx(weights, rel=1e-4)
    assert loss.total.item() == pytest.approx(total.item(), rel=1e-4)


@torch.no_grad()
def test_dflashs_loss_is_the_cross_entropy_of_each_masks_own_token(space):
    draft, objective, dataset = space.create("dflash", num_anchors=1000)
    samples, total, weights = [dataset[0], dataset[1]], 0, 0
    for sample in samples:
        ids, aux = sample["input_ids"], sample["aux_hidden"]
        for anchor in sample["loss_mask"].nonzero()[:, 0].tolist():
            block = draft.blocks_at(torch.tensor([[anchor]]), ids[None], aux[None])[0, 0]
            for slot in range(1, min(4, len(ids) - anchor)):
                log_q = draft.lm_head(block[slot]).log_softmax(-1)
                total -= math.exp(-(slot - 1) / 4) * log_q[ids[anchor + slot]]
                weights += math.exp(-(slot - 1) / 4)
    torch.manual_seed(0)
    loss = draft.loss(speccache.collate(samples), objective)
    assert loss.weight.item() == pytest.approx(weights, rel=1e-4)
    assert loss.total.item() == pytest.approx(total.item(), rel=1e-4)


@torch.no_grad()
def test_eagle3s_loss_meets_the_teachers_row_for_each_step(space):
    draft, objective, dataset = space.create("eagle3")
    samples, total = [dataset[0], dataset[1]], 0
    for sample in samples:
        states = draft(sample["input_ids"][None], sample["aux_hidden"][None])[0]
        teacher = dataset.logits(sample["last_hidden"])[:, draft.t2d].softmax(-1)
        for place, step in itertools.product(sample["loss_mask"].nonzero()[:, 0], range(3)):
            if place - 2 - step >= 0:
                log_q = draft.lm_head(states[place - 2 - step, step]).log_softmax(-1)
                total -= 0.8**step * (teacher[place - 1] * log_q).sum()
    loss = draft.loss(speccache.collate(samples), objective)
    assert loss.total.item() == pytest.approx(total.item(), rel=1e-4)


def test_anchors_are_supervised_and_have_a_supervised_successor():
    mask = torch.tensor(
        [[0, 1, 1, 1, 0, 1, 1], [0, 0, 1, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0]]
    ).bool()
    torch.manual_seed(0)
    assert draw_anchors(mask, 9).sort().values.tolist() == [[1, 2, 5], [-1, -1, 2], [-1, -1, -1]]
    assert {int(draw_anchors(mask, 1)[0, 0]) for _ in range(100)} == {1, 2, 5}
