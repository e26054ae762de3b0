"""What `compact` promises at coarse errors, and its blocks against the reference reader."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import speccache
from spec import reference_reader
from speccache import Field, Prompt
from speccache.codecs import compact_v1, hidden, symbol_loops
from speccache.codecs.sections import BlockError, pack
from speccache.format.values import to_float32
from speccache.reading.tensors import to_storage_dtype
from tests.codecs.helpers import encode, read, row_errors, shard_bytes, states, write
from tests.codecs.test_compact_quantising import DRAFT
from tests.codecs.test_prefixes import PROMPTS, last_hidden_blocks
from tests.codecs.test_values import round_trip
from tests.support.caches import make_prompts

MARK = b"\xff" * 4


def wide(prompt):
    return states(prompt.input_ids, 512)


def field_of(width, dtype="bfloat16"):
    return Field(name="aux_hidden", dtype=dtype, shape=(width,), layers=(0,))


def test_each_field_has_its_error_and_a_coarse_one_is_smaller_than_rounding_gives(tmp_path):
    prompts = make_prompts([250] * 3)
    written = write(tmp_path / "draft", prompts, "compact:aux=30%,last=5%", wide)
    errors = row_errors(written, read(tmp_path / "draft"))
    assert errors.mean(0) == pytest.approx([0.29, 0.29, 0.05], rel=0.1)
    stated = speccache.Dataset(tmp_path / "draft").manifest.row_errors().values()
    assert [error.mean for error in stated] == pytest.approx(errors.mean(0), rel=1e-3)
    values = to_storage_dtype(field_of(512), written[0][:, 0])
    first_version = compact_v1.encode(field_of(512), values, 0.3, None)
    assert len(encode("compact:aux=30%", field_of(512), values)) < 0.7 * len(first_version)


def test_only_rows_that_no_loss_reads_are_coarse(tmp_path):
    ids = make_prompts([500])[0].input_ids
    mask = np.arange(500) % 100 >= 70
    written = write(tmp_path / "coarse", [Prompt("a", ids, mask)], DRAFT, wide)
    write(tmp_path / "fine", [Prompt("a", ids, mask)], "compact:aux=30%,last=3%", wide)
    errors = row_errors(written, read(tmp_path / "coarse"))[:, 2]
    read_by_a_loss = np.convolve(mask, [1, 1, 1], "same") > 0
    assert errors[read_by_a_loss].max() < 0.035 and errors[~read_by_a_loss].mean() > 0.25
    assert shard_bytes(tmp_path / "coarse") < 0.8 * shard_bytes(tmp_path / "fine")

    speccache.convert(tmp_path / "coarse", tmp_path / "copy", codec="raw")
    manifests = (speccache.Dataset(tmp_path / name).manifest for name in ("coarse", "copy", "fine"))
    assert [manifest.coarse_unsupervised for manifest in manifests] == [True, True, False]


@pytest.mark.parametrize("codec", ["compact:aux=30%,last=5%", "compact:aux=100%,last=5%", DRAFT])
def test_a_prefix_is_stored_once_at_a_coarse_error(tmp_path, codec):
    write(tmp_path, PROMPTS, codec)
    assert len({tuple(blocks[:2]) for blocks in last_hidden_blocks(tmp_path)}) == 1


def test_other_states_under_equal_tokens_are_not_shared_at_a_coarse_error(tmp_path):
    def other_aux(prompt):
        rows = states(prompt.input_ids)
        rows[:, 0] = rows[:, int(prompt.id == "s1")]
        return rows

    write(tmp_path, PROMPTS[:2], "compact:aux=30%,last=5%", other_aux)
    first, second = last_hidden_blocks(tmp_path)
    assert first[0] != second[0]


@pytest.mark.parametrize(("first_is_supervised", "shares"), [(True, True), (False, False)])
def test_coarse_rows_never_stand_for_supervised_ones(tmp_path, first_is_supervised, shares):
    prompts = [
        Prompt(p.id, p.input_ids, np.arange(len(p)) >= (0 if is_supervised else 310))
        for p, is_supervised in zip(
            PROMPTS, [first_is_supervised, not first_is_supervised], strict=False
        )
    ]
    written = write(tmp_path, prompts, DRAFT)
    first, second = last_hidden_blocks(tmp_path)
    assert (first[0] == second[0]) == shares
    supervised = 0 if first_is_supervised else 1
    assert row_errors([written[supervised]], [read(tmp_path)[supervised]])[:, 2].max() < 0.04


def test_a_few_supervised_rows_do_not_hide_among_shared_coarse_ones(tmp_path):
    tokens = np.arange(len(PROMPTS[0]))
    early = (tokens >= 30) & (tokens < 40)
    prompts = [
        Prompt(name, PROMPTS[0].input_ids, (tokens >= 100) | also)
        for name, also in (("s0", False), ("s1", early))
    ]
    written = write(tmp_path, prompts, "compact:last=5%,unsupervised=15%")
    assert row_errors(written[1:], read(tmp_path)[1:])[early, 2].max() < 0.06


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("error", [30, 100])
@settings(max_examples=40)
@given(
    tokens=st.sampled_from([1, 2, 9, 40]),
    width=st.sampled_from([2, 3, 8, 65, 130]),
    seed=st.integers(0, 1000),
    kinds=st.lists(st.integers(0, 6), min_size=1, max_size=3),
)
@pytest.mark.filterwarnings("error")
def test_no_row_becomes_flat_or_infinite(error, dtype, tokens, width, seed, kinds):
    random, limits = np.random.default_rng(seed), torch.finfo(getattr(torch, dtype))
    rows = random.normal(size=(tokens, width))
    for row in rows:
        row[:] = [
            row,
            np.sign(row),
            1 + row / 5,
            1 + (row > 0) * limits.eps,
            row * 10.0 ** random.uniform(-44, 38),
            np.where(random.random(width) < 0.1, row, 0),
            row * limits.max / random.choice([2, 5, 20]),
        ][random.choice(kinds)]
    field = field_of(width, dtype)
    given = torch.from_numpy(rows).clamp(limits.min, limits.max).to(getattr(torch, dtype))
    values = to_storage_dtype(field, given)
    decoded = to_float32(field, round_trip(f"compact:aux={error}%", field, values))
    varies = (given != given[:, :1]).any(1).numpy()
    assert np.isfinite(decoded).all() and (decoded != decoded[:, :1]).any(1)[varies].all()
    # A residual is rounded down from at most 0.65 of a step, which is 3.4 errors long.
    assert row_errors([given], [torch.from_numpy(decoded)]).max() <= 0.023 * error


def forged_block(random, tokens, width, spare_escapes=b""):
    """A valid block of any classes, symbols, escapes and references, built from the spec."""
    count, strip = tokens + 2, -(-width // 32) * 4
    classes = random.choice([0, 5, 8, 63, 64, 65, 66, 67, 68, 77, 255], count).astype(np.uint8)
    steps = random.integers(0x3000, 0x3C00, count).astype("<u2").view(np.uint8).reshape(-1, 2).T
    distances = random.integers(np.maximum(np.arange(count) - 1, 1), size=(2, count))
    others = random.integers(256, size=(3, count))
    side = np.array([classes, others[0], *steps, *distances, *others[1:]], np.uint8)
    bits = [0 if kind == 0 else 2 if kind < 64 else 4 for kind in classes]
    symbols = [random.integers(256, size=each * strip, dtype=np.uint8) for each in bits]
    escapes = b""
    for each, row in zip(bits, symbols, strict=True):
        for shift in range(0, 8 if each else 0, each or 1):
            for byte in random.integers(120, 136, int((row >> shift & (1 << each) - 1 == 0).sum())):
                escapes += bytes([byte]) + (random.bytes(2) if byte == 128 else b"")
    escapes += spare_escapes
    ordered = [symbols[r] for r in np.argsort(classes, kind="stable")]
    coded = pack([np.concatenate([*ordered, np.frombuffer(escapes, np.uint8)])])
    head = MARK + random.bytes(1) + len(escapes).to_bytes(4, "little") + pack([side])
    return head + coded + random.bytes(int((classes % 8).sum()) * strip) + bytes(4)


@pytest.mark.parametrize("width", [1, 15, 33, 100, 128, 576])
def test_any_valid_block_decodes_as_the_reference_reader_decodes_it(width):
    random, field = np.random.default_rng(width), field_of(width, "float32")
    base, levels = None, np.zeros(1, np.int16)
    for _ in range(3):
        block, found = forged_block(random, 12, width), np.empty((12, width), np.float32)
        base = hidden.parse("compact", field, 12, block, base)
        base.write(0, found)
        given = reference_reader.Block(block)
        expected, levels = reference_reader.compact(given, "float32", 12, width, levels)
        assert found.tobytes() == expected.tobytes()


def test_escapes_that_no_field_asks_for_are_refused():
    block = forged_block(np.random.default_rng(0), 5, 40, b"\1")
    with pytest.raises(BlockError, match="escapes that do not fit"):
        hidden.parse("compact", field_of(40), 5, block, None)


@pytest.mark.parametrize(
    ("distance", "escapes", "stated", "cause"),
    [
        (1, bytes(32), 32, "before its chunk"),
        (0, bytes(31), 31, "escapes that do not fit"),
        (0, bytes(31) + b"\x80\0", 33, "escapes that do not fit"),
        (0, bytes(32), 2**32 - 1, "more escapes than codes"),
    ],
)
def test_a_block_that_asks_for_what_it_lacks_is_refused(distance, escapes, stated, cause):
    def block(distance, escapes, stated):
        """One token of 32 values, all of them escapes."""
        side = np.zeros((8, 3), np.uint8)
        side[0, 2], side[5, 2] = 8, distance
        coded = pack([np.frombuffer(bytes(8) + escapes, np.uint8)])
        return MARK + b"\0" + stated.to_bytes(4, "little") + pack([side]) + coded + bytes(4)

    hidden.parse("compact", field_of(32), 1, block(0, bytes(32), 32), None)
    with pytest.raises(BlockError, match=cause):
        hidden.parse("compact", field_of(32), 1, block(distance, escapes, stated), None)


@pytest.mark.parametrize("reach", [1, 3, 255])
def test_a_slot_is_reused_only_after_its_last_reference(reach):
    random, tokens = np.random.default_rng(reach), 256
    rows = np.zeros((symbol_loops.PLANES, tokens + 2), np.uint8)
    distances = rows[symbol_loops.DISTANCE : symbol_loops.WEIGHT, 2:]
    distances[...] = random.integers(np.minimum(np.arange(tokens), reach) + 1, size=(2, tokens))
    held = {0: None}
    for t, (one, two, own) in enumerate(symbol_loops.assign_slots(rows).tolist()):
        assert [held[one], held[two]] == [t - d if d else None for d in distances[:, t].tolist()]
        held[own] = t
    assert held[0] is None and max(held) <= reach + 1
