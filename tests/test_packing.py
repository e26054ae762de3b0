import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from speccache import UsageError, collate, cp_slice, pack

NUM_LAYERS, K, NUM_EXPERTS = 3, 4, 128


def routes_of(token):
    return [[(token * 7 + layer + 9 * k) % NUM_EXPERTS for k in range(K)] for layer in range(3)]


def make_samples(lengths, device="cpu"):
    """Each token has an id of its own, above 0, from which all of its other values follow."""
    samples = []
    for number, length in enumerate(lengths):
        ids = torch.arange(length) + 100 * number + 1
        routes = torch.tensor([routes_of(token) for token in ids.tolist()], dtype=torch.int8)
        sample = {
            "input_ids": ids,
            "loss_mask": ids % 3 > 0,
            "routed_experts": routes.view(length, NUM_LAYERS, K),
            "topk_logprobs": -ids[:, None].float().expand(length, 2),
            "reward": (ids % 64).bfloat16(),
        }
        samples.append({name: values.to(device) for name, values in sample.items()})
    return samples


def expected_share(lengths, cp_rank, cp_size):
    """A rank's (token id, position, sample) triples, worked out on lists."""
    share = []
    for number, length in enumerate(lengths):
        row = [(100 * number + 1 + position, position, number) for position in range(length)]
        while len(row) % (2 * cp_size):
            row.append((0, len(row), -1))
        size = len(row) // (2 * cp_size)
        for chunk in (cp_rank, 2 * cp_size - 1 - cp_rank):
            share += row[chunk * size : (chunk + 1) * size]
    return share


@pytest.mark.parametrize("cp_size", [1, 2, 4])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=6))
def test_routes_and_every_other_field_stay_with_their_token(cp_size, lengths):
    batch = pack(make_samples(lengths), cp_size=cp_size)
    places = []
    for cp_rank in range(cp_size):
        part = cp_slice(batch, cp_rank=cp_rank, cp_size=cp_size)
        row = {name: values[0].tolist() for name, values in part.items()}
        ids = row["input_ids"]
        triples = list(zip(ids, row["position_ids"], row["sequence_ids"], strict=True))
        assert triples == expected_share(lengths, cp_rank, cp_size)
        padding_routes = [list(range(K))] * NUM_LAYERS
        assert row["routed_experts"] == [routes_of(t) if t else padding_routes for t in ids]
        assert row["topk_logprobs"] == [[-t if t else -torch.inf] * 2 for t in ids]
        assert row["loss_mask"] == [t % 3 > 0 for t in ids]
        assert row["reward"] == [t % 64 for t in ids]
        assert batch["input_ids"][0, row["cp_index"]].tolist() == ids
        assert torch.equal(part["cu_seqlens_padded"], batch["cu_seqlens_padded"])
        places += row["cp_index"]
    assert sorted(places) == list(range(batch["input_ids"].shape[1]))


def test_a_worked_example():
    samples = make_samples([5, 2])
    batch = pack(samples, cp_size=2)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5, 0, 0, 0, 101, 102, 0, 0]]
    assert batch["cu_seqlens"].tolist() == [0, 5, 7]
    assert batch["cu_seqlens_padded"].tolist() == [0, 8, 12]
    assert batch["cu_seqlens"].dtype == batch["cu_seqlens_padded"].dtype == torch.int32
    assert all(batch[name].dtype == values.dtype for name, values in samples[0].items())
    assert "attention_mask" not in batch
    assert cp_slice(batch, cp_rank=0, cp_size=2)["input_ids"].tolist() == [[1, 2, 0, 0, 101, 0]]
    assert cp_slice(batch, cp_rank=1, cp_size=2)["input_ids"].tolist() == [[3, 4, 5, 0, 102, 0]]


def test_nothing_is_padded_by_default():
    batch = pack(make_samples([3, 1]))
    assert batch["input_ids"].tolist() == [[1, 2, 3, 101]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0]]
    assert batch["sequence_ids"].tolist() == [[0, 0, 0, 1]]
    assert batch["cu_seqlens"].tolist() == batch["cu_seqlens_padded"].tolist() == [0, 3, 4]


def test_a_route_that_was_not_captured_stays_so():
    samples = make_samples([3])
    samples[0]["routed_experts"][-1] = -1
    routes = pack(samples, cp_size=1)["routed_experts"][0, :, 0]
    assert routes[2:].tolist() == [[-1] * K, [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(routed_experts=s["routed_experts"][:-1]), "Sample 1: routed_experts"),
        (lambda s: s.update(reward=s["reward"].float()), "Sample 1: reward is torch.float32"),
        (lambda s: s.update(extra=s["reward"]), "same `fields`"),
    ],
)
@pytest.mark.parametrize("join", [pack, collate])
def test_samples_that_do_not_match_are_refused(join, change, message):
    samples = make_samples([3, 4])
    change(samples[1])
    with pytest.raises(UsageError, match=message):
        join(samples)


def test_collate_does_not_spread_one_layer_over_several():
    samples = make_samples([3, 4])
    samples[1]["routed_experts"] = samples[1]["routed_experts"][:, :1]
    with pytest.raises(UsageError, match="Sample 1: routed_experts"):
        collate(samples)


def test_collate_makes_its_mask_where_the_samples_are():
    assert collate(make_samples([3, 4], "meta"))["attention_mask"].is_meta


def test_what_is_not_samples_is_refused():
    (sample,) = make_samples([3])
    for samples in ([], [pack([sample])], sample):
        for join in (pack, collate):
            with pytest.raises(UsageError, match="list of one or more samples"):
                join(samples)
    with pytest.raises(UsageError, match="Remove position_ids"):
        pack([sample | {"position_ids": torch.arange(3)}])
    with pytest.raises(UsageError, match="cp_size must be"):
        pack([sample], cp_size=0)


def test_cp_slice_refuses_what_it_would_cut_wrongly():
    samples = make_samples([5, 2])
    batch = pack(samples, cp_size=2)
    for given_batch, cp_rank, message in [
        (batch, 2, "cp_rank must be"),
        (batch, -1, "cp_rank must be"),
        (pack(samples, cp_size=1), 0, "multiples of 4"),
        (cp_slice(batch, cp_rank=0, cp_size=2), 0, "already a slice"),
        (samples[0], 0, "not packed"),
        (batch | {"labels": batch["input_ids"][:, 1:]}, 0, "labels has the shape"),
    ]:
        with pytest.raises(UsageError, match=message):
            cp_slice(given_batch, cp_rank=cp_rank, cp_size=2)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_samples_on_a_gpu_stay_there():
    cpu, gpu = (
        cp_slice(pack(make_samples([5, 9], device), cp_size=2), cp_rank=1, cp_size=2)
        for device in ("cpu", "cuda")
    )
    assert all(gpu[name].is_cuda and torch.equal(gpu[name].cpu(), cpu[name]) for name in cpu)
