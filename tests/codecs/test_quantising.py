"""`int8` quantised in torch, held against the host's encoder bit for bit."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from speccache import Field
from speccache.codecs import hidden, int8_quantising
from speccache.codecs.chunks import ChunkEncoder
from speccache.codecs.quantising import QuantisedForward
from speccache.format.codec import Codec
from speccache.format.fields import columns_of
from speccache.reading.tensors import to_storage_dtype
from tests.codecs.helpers import extreme_states, row_errors, states

INT8 = Codec.parse("int8")
DTYPES = ["bfloat16", "float16", "float32"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def columns_for(rows):
    dtype = str(rows.dtype).removeprefix("torch.")
    field = Field(name="aux_hidden", dtype=dtype, shape=rows.shape[2:], layers=range(len(rows)))
    return list(columns_of([field]).values())


def on_device(rows, lengths, device="cpu"):
    mask = np.ones(rows.shape[1], np.uint8)
    forward = QuantisedForward(INT8, columns_for(rows), rows.to(device), lengths, mask)
    return forward.split({name: part.cpu().numpy() for name, part in forward.tensors.items()})


def encode(rows, quantised=None):
    """Return one chunk's blocks, errors and decoded bytes. The device path is given no states."""
    columns = columns_for(rows)
    given = rows if quantised is None else torch.full_like(rows, torch.nan)
    values = {c.name: to_storage_dtype(c.field, r) for c, r in zip(columns, given, strict=True)}
    encoded = ChunkEncoder(INT8, columns).encode(values | {"loss_mask": None}, quantised)
    return encoded.blocks, encoded.errors, [column.tobytes() for column in values.values()]


def require_equal(rows, lengths, device):
    chunks = on_device(rows, lengths, device)
    for chunk, own in zip(chunks, rows.split(lengths, 1), strict=True):
        assert encode(own, chunk) == encode(own)
    return [chunk.states is None for chunk in chunks]


def target_states(tokens, width, dtype="bfloat16"):
    rows = states(np.arange(tokens) % 50, width, 2).transpose(0, 1).contiguous()
    rows[:, ::97, 3 % width] = 26_000
    rows[0, 5] = 0
    return rows.to(getattr(torch, dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [100, 576])
def test_the_device_gives_the_hosts_bytes(device, dtype, width):
    lengths = [33, 256, 1, 2, 129, 64]
    assert all(require_equal(target_states(sum(lengths), width, dtype), lengths, device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_values_give_the_hosts_bytes(device, dtype):
    random = np.random.default_rng(0)
    stayed = []
    for width, _ in itertools.product([1, 2, 9, 65, 130], range(6)):
        lengths = random.choice([1, 2, 9, 40], 3).tolist()
        given = extreme_states(random, (sum(lengths), width), dtype)
        stayed += require_equal(given[None], lengths, device)
    assert 0.3 < np.mean(stayed) < 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_chunks_bytes_do_not_depend_on_its_forward(device, monkeypatch):
    lengths = [70, 9, 200, 31]
    rows = target_states(sum(lengths), 128)
    own = rows[:, 70:79]
    expected = encode(own)
    assert encode(own, *on_device(own.contiguous(), [9], device)) == expected
    rows[:, 69], rows[:, 79, 0], rows[:, -1] = torch.nan, torch.inf, torch.nan
    for values in (1, 3 * 200 * 128, 1 << 25):
        monkeypatch.setattr(int8_quantising, "_BATCH_VALUES", values)
        chunk = on_device(rows, lengths, device)[1]
        assert chunk.states is None and encode(own, chunk) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_chunk_that_the_device_cannot_finish_is_encoded_on_the_host(device):
    rows = target_states(120, 128)
    # A row of nearly one value, and then more exact values than the list has room for.
    rows[1, 50] = 1 + rows[1, 50].abs() / 100
    rows[1, 80:] *= 1e25
    assert require_equal(rows, [41, 39, 40], device)[::2] == [True, False]
    assert require_equal(rows[:, :80].contiguous(), [41, 39], device) == [True, False]


def test_the_decoded_values_and_errors_are_those_of_the_block():
    rows = target_states(200, 100)
    blocks, errors, decoded = encode(rows, *on_device(rows, [200]))
    for column, given, block, claimed in zip(columns_for(rows), rows, blocks, decoded, strict=True):
        found = torch.empty_like(given)
        hidden.parse("int8", column.field, 200, block, None).write(
            0, found.view(torch.int16).numpy()
        )
        assert found.view(torch.int16).numpy().tobytes() == claimed
        measured, stated = row_errors([given], [found]), errors[column.name]
        assert (stated.mean, stated.max) == pytest.approx((measured.mean(), measured.max()), 1e-5)


def test_no_value_is_read_and_the_operations_do_not_grow_with_the_chunks():
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += not function.is_view
            return function(*args, **kwargs or {})

    counts = []
    for chunks in (1, 60):
        # A tensor on this device has no values, so any wait for one would raise.
        rows = torch.empty(6, 256 * chunks, 256, dtype=torch.bfloat16, device="meta")
        with Count() as count:
            forward = QuantisedForward(INT8, columns_for(rows), rows, [256] * chunks, None)
        counts.append(count.calls)
    assert counts[0] == counts[1] < 300
    assert sum(part.nbytes for part in forward.tensors.values()) < 0.56 * rows.nbytes


@pytest.mark.cuda
def test_the_host_does_not_wait_for_a_gpu():
    rows = target_states(300, 128).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        forward = QuantisedForward(INT8, columns_for(rows), rows, [256, 44], np.ones(300, np.uint8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert forward.tensors["fits"].all()
