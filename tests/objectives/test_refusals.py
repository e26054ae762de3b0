import pytest
import torch

from speccache import Dataset, UsageError, collate, pack
from speccache_objectives import DenseLoss, DraftVocabulary, SparseTVD
from tests.objectives.helpers import POLICY, RAW, ROWS, TOKENS, WIDTH, random, write_cache


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"hidden": None, "topk": POLICY}, "only the top 5.*Use SparseTVD, or capture"),
        ({"hidden": None, "topk": RAW}, "only the top 5 tokens of each row. Capture again"),
        ({"head": None}, "lacks the target's head.*convert --model"),
    ],
)
def test_dense_losses_need_the_whole_distribution(tmp_path, cache, message):
    with pytest.raises(UsageError, match=message):
        DenseLoss(write_cache(tmp_path / "cache", **cache), "kl")


@pytest.mark.parametrize("deployment", [False, True])
@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"hidden": None, "topk": RAW}, "raw top-k.*--topk-kind policy, or capture with --fields"),
        ({"topk": RAW}, "raw top-k.*Either use DenseLoss"),
        ({}, "has no top-k"),
        ({"head": None}, "has no top-k.*convert --model` and use DenseLoss"),
        ({"topk": {"rows": "all"}}, "does not say"),
        ({"topk": {"kind": "policy"}}, "needs the policy's temperature"),
        ({"topk": POLICY | {"temperature": 0}}, "needs the policy's temperature"),
    ],
)
def test_exact_tvd_needs_a_policy(tmp_path, cache, message, deployment):
    with pytest.raises(UsageError, match=message):
        SparseTVD(write_cache(tmp_path / "cache", **cache), deployment=deployment)


def test_a_field_that_was_left_out_is_named(tmp_path):
    write_cache(tmp_path / "cache", topk=POLICY)
    with pytest.raises(UsageError, match="Add 'last'"):
        DenseLoss(Dataset(tmp_path / "cache", fields="topk"), "kl")
    with pytest.raises(UsageError, match="Add 'topk'"):
        SparseTVD(Dataset(tmp_path / "cache", fields="last"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "l1"}, "one of soft_ce, kl, tvd"),
        ({"ce_weight": 1.5}, "ce_weight"),
        ({"chunk_tokens": 0}, "chunk_tokens"),
        ({"vocabulary": DraftVocabulary(torch.arange(4), 100)}, "for a target of 100 tokens"),
    ],
)
def test_bad_settings(dataset, settings, message):
    with pytest.raises(UsageError, match=message):
        DenseLoss(dataset, **{"kind": "kl"} | settings)


LOGITS = random(2, 8, TOKENS)
ANCHORS = torch.arange(8).expand(2, 8)


@pytest.mark.parametrize(
    ("draft", "options", "message"),
    [
        (LOGITS[:, :-1], {}, "uncut and unshifted"),
        (LOGITS[0], {}, "uncut and unshifted"),
        (LOGITS[..., :WIDTH], {}, "8 columns.*`vocabulary=`.*`head=`"),
        (LOGITS, {"ahead": 0}, "ahead must be"),
        (LOGITS, {"anchors": ANCHORS + 1}, "from 0 to 7"),
        (LOGITS, {"anchors": ANCHORS - 2}, "from 0 to 7"),
        (LOGITS, {"anchors": ANCHORS > 3}, "int64 positions"),
        (LOGITS, {"anchors": ANCHORS[0]}, "int64 positions"),
        ((LOGITS, ANCHORS), {}, "as one tensor"),
        ((LOGITS, ANCHORS.T), {"head": torch.add}, "leading axes"),
        (LOGITS, {"head": lambda rows: rows[None]}, "one row of logits for each"),
    ],
)
def test_a_draft_that_does_not_fit_the_batch(dataset, samples, draft, options, message):
    with pytest.raises(UsageError, match=message):
        SparseTVD(dataset)(draft, collate(samples[:2]), **options)


def test_whole_logits_are_not_taken_for_a_draft_vocabulary(dataset, samples):
    objective = SparseTVD(dataset, vocabulary=DraftVocabulary(torch.arange(4) + 1, ROWS))
    with pytest.raises(UsageError, match="20 columns, and its vocabulary 4"):
        objective(LOGITS, collate(samples[:2]))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("attention_mask", None, "has no attention_mask"),
        ("topk_ids", None, "has no topk_ids"),
        ("loss_mask", lambda mask: mask[:, 1:], "loss_mask has the shape"),
        ("loss_mask", lambda mask: mask.roll(-1, 1), "was not stored"),
        ("loss_mask", lambda mask: mask.roll(1, 1), "was not stored"),
        ("input_ids", lambda ids: ids + TOKENS, "not among the 20"),
        ("topk_ids", lambda ids: ids + TOKENS, "not a policy"),
        ("topk_logprobs", lambda logprobs: logprobs - 0.1, "not a policy"),
    ],
)
def test_a_batch_that_was_tampered_with(dataset, samples, name, change, message):
    batch = collate(samples[:2])
    values = batch.pop(name)
    with pytest.raises(UsageError, match=message):
        SparseTVD(dataset)(LOGITS, batch | ({name: change(values)} if change else {}))


def test_a_packed_row_is_not_taken_for_one_sample(dataset, samples):
    batch = pack(samples[:2])
    batch["attention_mask"] = batch.pop("sequence_ids") >= 0
    with pytest.raises(UsageError, match="has no sequence_ids"):
        SparseTVD(dataset)(random(1, 13, TOKENS), batch)
