"""`compact` quantised in torch, held against the host's encoder bit for bit."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from speccache.codecs import compact_quantising
from speccache.codecs.chunks import ChunkEncoder
from speccache.codecs.quantising import QuantisedForward, has_device_stage
from speccache.format.codec import Codec
from speccache.format.fields import columns_of
from speccache.reading.tensors import to_storage_dtype
from tests.codecs.helpers import extreme_states, states
from tests.support.caches import hidden

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
DRAFT = "compact:aux=30%,last=3%,unsupervised=30%"
CODECS = ["compact", "compact:0.2%", "compact:aux=100%,last=5%", DRAFT]


def columns_for(rows):
    dtype = str(rows.dtype).removeprefix("torch.")
    return list(columns_of(hidden(dtype, tuple(range(len(rows) - 1)), rows.shape[2])).values())


def mask_of(rows):
    return (np.arange(rows.shape[1]) % 23 > 11).astype(np.uint8)


def quantise(codec, rows, lengths):
    return QuantisedForward(Codec.parse(codec), columns_for(rows), rows, lengths, mask_of(rows))


def encode(codec, rows, mask, quantised=None):
    """Return a chunk's blocks and decoded bytes, and its errors. A device's chunk has no states."""
    columns = columns_for(rows)
    given = rows if quantised is None else torch.full_like(rows, torch.nan)
    values = {c.name: to_storage_dtype(c.field, r) for c, r in zip(columns, given, strict=True)}
    encoder = ChunkEncoder(Codec.parse(codec), columns)
    encoded = encoder.encode(values | {"loss_mask": mask}, quantised)
    errors = [(error.mean, error.max) for error in encoded.errors.values()]
    return (encoded.blocks, [column.tobytes() for column in values.values()]), errors


def require_equal(codec, rows, lengths, device, skipped=()):
    """Return for each chunk whether the device finished it."""
    forward = quantise(codec, rows.to(device), lengths)
    assert all(tensor.is_contiguous() for tensor in forward.tensors.values())
    chunks = forward.split({name: part.cpu().numpy() for name, part in forward.tensors.items()})
    for chunk in chunks:
        if chunk.number not in skipped:
            own, mask = rows[:, chunk.rows], mask_of(rows)[chunk.rows]
            found, expected = encode(codec, own, mask, chunk), encode(codec, own, mask)
            # The errors too, since a shard's header holds them.
            assert found == expected
    return [chunk.states is None for chunk in chunks]


def target_states(tokens, width, dtype="bfloat16", columns=3):
    rows = states(np.arange(tokens) % 50, width, columns).transpose(0, 1).contiguous()
    rows[:, ::97, 3] = 26_000
    rows[:, ::5, 7] = 60
    rows[0, 5] = 0
    return rows.to(getattr(torch, dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("dtype", "width", "columns"),
    [("bfloat16", 576, 3), ("float16", 100, 10), ("float32", 1100, 1)],
)
def test_the_device_gives_the_hosts_bytes(device, codec, dtype, width, columns):
    lengths = [33, 256, 1, 2, 9, 64]
    rows = target_states(sum(lengths), width, dtype, columns + 1)
    assert all(require_equal(codec, rows, lengths, device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_extreme_values_give_the_hosts_bytes(device, dtype):
    random = np.random.default_rng(0)
    stayed = []
    for width, codec in itertools.product([1, 2, 9, 65, 130], CODECS):
        lengths = random.choice([1, 2, 9, 40], 3).tolist()
        given = extreme_states(random, (2, sum(lengths), width), dtype)
        stayed += require_equal(codec, given, lengths, device)
    assert 0.2 < np.mean(stayed) < 1


@pytest.mark.parametrize("device", DEVICES)
def test_nan_in_other_chunks_and_small_batches_change_nothing(device, monkeypatch):
    monkeypatch.setattr(compact_quantising, "_BATCH_VALUES", 50 * 128)
    rows = target_states(150, 128)
    rows[:, 69], rows[:, 110, 0], rows[:, -1, 9] = torch.nan, torch.inf, torch.nan
    assert require_equal(DRAFT, rows, [70, 40, 40], device, skipped=(0, 2))[1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_chunk_that_the_device_cannot_finish_is_encoded_on_the_host(device):
    rows = target_states(120, 128)
    rows[1, 50] = 1 + rows[1, 50].abs() / 1000
    assert require_equal("compact", rows, [41, 39, 40], device) == [True, False, True]
    # These are more exact values than the list has room for.
    rows[1, 80:] *= 1e25
    assert not any(require_equal("compact", rows, [41, 39, 40], device))


def test_a_plan_of_the_first_version_stays_on_the_host():
    codec = Codec.parse("compact")
    assert has_device_stage(codec) and not has_device_stage(codec.first_version())


@pytest.mark.parametrize(("codec", "most"), [("compact", 350), (DRAFT, 750)])
def test_no_value_is_read_and_the_operations_do_not_grow_with_the_chunks(codec, most):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += not function.is_view
            return function(*args, **kwargs or {})

    counts = []
    for chunks in (1, 8):
        # A tensor on this device has no values, so any wait for one would raise.
        rows = torch.empty(6, 256 * chunks, 4096, dtype=torch.bfloat16, device="meta")
        with Count() as count:
            forward = quantise(codec, rows, [256] * chunks)
        counts.append(count.calls)
    assert counts[0] == counts[1] < most
    assert sum(part.nbytes for part in forward.tensors.values()) < 0.55 * rows.nbytes


@pytest.mark.cuda
def test_the_host_does_not_wait_for_a_gpu():
    rows = target_states(300, 128).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        forward = quantise(DRAFT, rows, [256, 44])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert forward.tensors["fits"].all()
