"""Every layout against the batch that the peer's own dataset and collator made."""

import pytest
import torch
from safetensors.torch import load_file

import speccache
from speccache import Dataset, Loader, Prompt, collate_for
from speccache.plugin import HeadInfo, TargetInfo, TokenizerInfo
from tests.layouts.helpers import differing, flatten, policy, prenorm, routes, write
from tests.support.caches import REPOSITORY, hidden

FIXTURES = REPOSITORY.parent / "shared/fixtures"
pytestmark = pytest.mark.skipif(not FIXTURES.is_dir(), reason=f"{FIXTURES} is absent")

TARGET = TargetInfo(model_type="llama", num_layers=8, hidden_size=16, vocab_size=96)
TOKENIZER = TokenizerInfo(size=96, pad_id=1, eos_ids=(2,))
HIDDEN = hidden(layers=(1, 3, 5), width=16)
LENGTHS = [13, 17, 11]
LAYERS = {"source_layers": [1, 3, 5]}


def cache_of(folder, tensors, fields, head=None):
    """Write the six expected samples as a cache of ours."""
    ids = [tensors[f"{n}/input_ids"] for n in range(6)]
    masks = [tensors.get(f"{n}/loss_mask", torch.ones_like(ids[n])) for n in range(6)]
    prompts = [Prompt(str(n), ids[n].numpy(), masks[n].bool().numpy()) for n in range(6)]

    def values(fields, prompt):
        return {field.name: tensors[f"{prompt.id}/{field.name}"] for field in fields}

    return Dataset(write(folder, prompts, fields, values, head, TARGET, TOKENIZER))


def expected(fixture):
    return load_file(FIXTURES / fixture / "expected.safetensors")


def recorded(fixture, file="batch"):
    return load_file(FIXTURES / fixture / f"{file}.safetensors")


def batches(dataset, name, max_length=None, **options):
    loader = Loader(dataset, 3, False, 0, max_length, name, layout_options=options)
    collated = collate_for(dataset, name, max_length=max_length, **options)(
        [dataset[n] for n in range(3)]
    )
    return [flatten(next(iter(loader))), flatten(collated)]


def blank_padding(batch, keys, lengths):
    for key in keys:
        for row, length in zip(batch[key], lengths, strict=True):
            row[length:] = 0
    return batch


@pytest.mark.parametrize(
    ("name", "max_length"),
    [
        ("deepspec", None),
        ("specforge-eagle3", 64),
        ("specforge-dflash", 64),
        ("specforge-dspark", 64),
    ],
)
def test_zero_padded_batches(tmp_path, name, max_length):
    fixture = name.replace("-", "_")
    dataset = cache_of(tmp_path, expected(fixture), HIDDEN[:1] if "dflash" in name else HIDDEN)
    for batch in batches(dataset, name, max_length):
        assert differing(batch, recorded(fixture)) == []


def test_automodel_dspark(tmp_path):
    dataset = cache_of(tmp_path, expected("automodel_dspark"), HIDDEN)
    live = ["target_hidden_states", "target_last_hidden_states"]
    for batch in batches(dataset, "automodel-dspark", 20):
        assert differing(batch, blank_padding(recorded("automodel_dspark"), live, LENGTHS)) == []


def test_automodel_eagle3(tmp_path):
    teacher = load_file(FIXTURES / "teacher.safetensors")
    info = HeadInfo(num_logits=96)
    head = speccache.Head(info, teacher["embed_tokens.weight"], teacher["lm_head.weight"])
    # Its own cache has no final state. The DSpark one has that of the same samples.
    tensors = expected("automodel_dspark") | expected("automodel_eagle3")
    dataset, selected = cache_of(tmp_path, tensors, HIDDEN, head), tensors["selected_token_ids"]
    for batch in batches(dataset, "automodel-eagle3", 20, selected_token_ids=selected):
        theirs = blank_padding(recorded("automodel_eagle3"), ["aux_hidden_states"], LENGTHS)
        assert torch.equal(batch["target_probs"][:, -1], theirs["target_probs"][:, -1])
        ours, their_probs = (
            blank_padding(b, ["target_probs"], [n - 1 for n in LENGTHS]).pop("target_probs")
            for b in (batch, theirs)
        )
        assert differing(batch, theirs) == []
        # The peer had the final state in fp32, and we have it rounded to bf16.
        torch.testing.assert_close(ours, their_probs, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    ("name", "file"), [("speculators", "batch"), ("speculators-eagle3", "batch_eagle3")]
)
def test_speculators(tmp_path, name, file):
    tensors = expected("speculators")
    tensors |= {f"{n}/last_hidden_prenorm": tensors[f"{n}/last_hidden"] for n in range(6)}
    dataset = cache_of(tmp_path, tensors, HIDDEN[:1] + prenorm(width=16))
    for batch in batches(dataset, name, 64):
        # The recording holds only tensors.
        assert differing(batch, recorded("speculators", file) | {"error_records": 0}) == []


def test_modelopt(tmp_path):
    theirs, flag = recorded("modelopt"), "base_model_outputs/base_hidden_prenorm"
    theirs[flag] = theirs[flag].item()
    for batch in batches(cache_of(tmp_path, expected("modelopt"), HIDDEN), "modelopt", 24):
        assert differing(batch, theirs) == []


def test_modelopt_sparse(tmp_path):
    tensors = expected("modelopt_sparse")
    for n in range(6):
        for name, empty in (("topk_ids", 0), ("topk_logprobs", -torch.inf)):
            stored = tensors[f"{n}/{name}"]
            rows = stored.new_full((len(tensors[f"{n}/input_ids"]), 4), empty)
            tensors[f"{n}/{name}"] = rows.index_copy(0, tensors[f"{n}/topk_positions"], stored)
    theirs = recorded("modelopt_sparse")
    # A slot of probability 0 is padding: the peer leaves an id in it, and a cache stores none.
    theirs["teacher_topk_tok"] *= theirs["teacher_topk_prob"] > 0
    for batch in batches(cache_of(tmp_path, tensors, policy(4)), "modelopt-sparse", 24):
        assert differing(batch, theirs) == []


def test_nemo_rl(tmp_path):
    tensors = expected("nemo_rl")
    for n in range(6):
        # A forward routes the last token too, and the layout has to hide that.
        tensors[f"{n}/routed_experts"][-1] = torch.tensor([9, 4])
    for batch in batches(cache_of(tmp_path, tensors, routes(num_experts=16)), "nemo-rl"):
        unrecorded = ["input_ids", "sample_mask", "token_mask"]
        assert differing(batch, recorded("nemo_rl")) == unrecorded


@pytest.mark.parametrize(
    ("fixture", "name", "max_length", "declared"),
    [
        ("deepspec", "deepspec", None, {}),
        ("automodel_dspark", "automodel-dspark", 20, {"pad_id": 1}),
        ("specforge_eagle3", "specforge-eagle3", 64, LAYERS),
        ("specforge_dflash", "specforge-dflash", 64, LAYERS),
        ("specforge_dspark", "specforge-dspark", 64, LAYERS),
        ("speculators", "speculators", 64, LAYERS),
        ("modelopt", "modelopt", 24, LAYERS | {"source_format": "modelopt"}),
        ("modelopt_sparse", "modelopt-sparse", 24, {}),
    ],
)
def test_a_peers_cache_opened_in_place_gives_its_batch(
    tmp_path, fixture, name, max_length, declared
):
    decoded = {"local_cache": tmp_path} if "sparse" in name else {}
    dataset, theirs = (
        Dataset(FIXTURES / fixture / "cache", **declared, **decoded),
        recorded(fixture),
    )
    if name == "automodel-dspark":
        blank_padding(theirs, ["target_hidden_states", "target_last_hidden_states"], LENGTHS)
    if name == "modelopt-sparse":
        theirs["teacher_topk_tok"] *= theirs["teacher_topk_prob"] > 0
    for batch in batches(dataset, name, max_length):
        plain = sorted(key for key, value in batch.items() if not isinstance(value, torch.Tensor))
        assert differing(batch, theirs) == plain
        assert not any(batch[key] for key in plain)
