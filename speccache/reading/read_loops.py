"""Reads, hashes and places raw blocks in one call without the GIL. Importing this loads numba.

A batch's memory is seldom in the processor's cache, and a read into it first fetches every line
that it overwrites. So blocks are read into a small buffer instead. One pass over that buffer
computes the XXH3 checksum, and moves the rows on with non-temporal stores, which fetch nothing.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, inline, kernel

USABLE = not numba.config.DISABLE_JIT
# XXH3 takes its input in stripes of this size. Rows must start and end at multiples of it.
_STRIPE = 64
# XXH3 hashes shorter inputs in other ways.
_LEAST_BYTES = 241
_PAGE = 4096
# A smaller read would make smaller requests to a network file system.
_PIECE_BYTES = 1 << 20
_BUFFER_BYTES = _PIECE_BYTES + _PAGE

# XXH3's constants, from its specification.
_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
        "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
        "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
        "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
        "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
)
_PRIME32_1, _PRIME64_1 = 0x9E3779B1, 0x9E3779B185EBCA87
_FIRST_SUMS = (
    0xC2B2AE3D,
    _PRIME64_1,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x85EBCA77,
    0x27D4EB2F165667C5,
    _PRIME32_1,
)
_AVALANCHE = 0x165667919E3779F9
_STRIPES_PER_SCRAMBLE = 16
# Where in the secret the keys of the scramble, the last stripe and the merge start.
_SCRAMBLE_KEY, _LAST_KEY, _MERGE_KEY = 128, 121, 11

# numba has no vectors and no non-temporal store, so those few steps are written in LLVM's terms.
_WORD, _WIDE, _INDEX = ir.IntType(64), ir.IntType(128), ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, 8)


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.piece = np.empty(_BUFFER_BYTES, np.uint8)


buffers = _Buffers()


class _StripeType(types.Type):  # type: ignore[misc]
    """A stripe as eight 64-bit lanes."""


_LANES = _StripeType("stripe")
register_model(_StripeType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, INTEGER))


def _instructions(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Let kernels call a function that takes an LLVM builder, and then values of these types."""

    def decorate(build: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            made = build(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if made is None else made

        signature = result(types.StarArgTuple.from_types(arguments))
        return intrinsic(lambda typing, *given: (signature, generate))

    return decorate


def _in_each_lane(value: int) -> Any:
    return _VECTOR([value] * 8)


@_instructions(_LANES, INTEGER)
def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=1)


@_instructions(types.void, INTEGER, _LANES)
def _store_past_cache(builder: Any, address: Any, lanes: Any) -> None:
    store = builder.store(lanes, builder.inttoptr(address, _VECTOR.as_pointer()), align=_STRIPE)
    store.set_metadata("nontemporal", builder.module.add_metadata([_INDEX(1)]))


@_instructions(types.void)
def _finish_stores(builder: Any) -> None:
    """Without this, another thread or a device could still see the memory's old contents."""
    builder.fence("seq_cst")


@_instructions(_LANES)
def _zeros(builder: Any) -> Any:
    return _in_each_lane(0)


@_instructions(_LANES)
def _first_sums(builder: Any) -> Any:
    return _VECTOR(list(_FIRST_SUMS))


@_instructions(_LANES, _LANES, _LANES, _LANES)
def _accumulate(builder: Any, sums: Any, data: Any, key: Any) -> Any:
    keyed = builder.xor(data, key)
    low = builder.and_(keyed, _in_each_lane(0xFFFFFFFF))
    product = builder.mul(low, builder.lshr(keyed, _in_each_lane(32)))
    pairs_swapped = ir.VectorType(_INDEX, 8)([lane ^ 1 for lane in range(8)])
    return builder.add(
        sums, builder.add(product, builder.shuffle_vector(data, data, pairs_swapped))
    )


@_instructions(_LANES, _LANES, _LANES)
def _scramble(builder: Any, sums: Any, key: Any) -> Any:
    mixed = builder.xor(builder.xor(sums, builder.lshr(sums, _in_each_lane(47))), key)
    return builder.mul(mixed, _in_each_lane(_PRIME32_1))


@_instructions(types.uint64, _LANES, _LANES, INTEGER)
def _merge(builder: Any, sums: Any, key: Any, size: Any) -> Any:
    keyed, total = builder.xor(sums, key), builder.mul(size, _WORD(_PRIME64_1))
    lanes = [builder.zext(builder.extract_element(keyed, _INDEX(n)), _WIDE) for n in range(8)]
    for product in map(builder.mul, lanes[::2], lanes[1::2]):
        folded = builder.xor(product, builder.lshr(product, _WIDE(64)))
        total = builder.add(total, builder.trunc(folded, _WORD))
    total = builder.mul(builder.xor(total, builder.lshr(total, _WORD(37))), _WORD(_AVALANCHE))
    return builder.xor(total, builder.lshr(total, _WORD(32)))


@inline
def _address(values: NDArray[Any]) -> Any:
    return np.int64(values.ctypes.data)


@inline
def _row_address(out: NDArray[np.uint8], token: Any, slot: Any) -> Any:
    return _address(out) + token * out.strides[0] + slot * out.strides[1]


@inline
def _takes(out: NDArray[np.uint8]) -> bool:
    """Whether the rows are whole stripes, at the addresses that non-temporal stores need."""
    edges = _address(out) | out.strides[0] | out.strides[1] | out.shape[2]
    return edges % _STRIPE == 0 and out.strides[2] == 1 and out.shape[2] >= _LEAST_BYTES


@kernel(
    INTEGER,
    array("uint64", 2),
    array("uint8", writable=True),
    array("uint8", 3, writable=True, layout="A"),
)
def read_blocks(
    descriptor: int, blocks: NDArray[np.uint64], buffer: NDArray[np.uint8], out: NDArray[np.uint8]
) -> bool:
    """Fill `out`, [tokens, slots, bytes], and return whether all blocks were read and are intact.

    A row of `blocks` has a block's offset, its tokens, its checksum, its first token and its slot.
    Tokens past the end of `out` are only hashed.
    """
    intact = _takes(out) and len(buffer) >= _BUFFER_BYTES
    secret, row_bytes = _address(_SECRET), out.shape[2]
    for block in blocks:
        if not intact:
            break
        offset, size = np.int64(block[0]), np.int64(block[1]) * row_bytes
        token, slot = np.int64(block[3]), np.int64(block[4])
        # AMD's Zen 3 copies four times slower to just past the source's position in its page.
        in_page = (offset + _PAGE // 2) & (_PAGE - _STRIPE)
        piece = _address(buffer) + (in_page - _address(buffer)) % _PAGE
        sums, stripe, last, in_row = _first_sums(), 0, size // _STRIPE - 1, 0
        for done in range(0, size, _PIECE_BYTES):
            count = min(_PIECE_BYTES, size - done)
            if _pread(descriptor, piece, count, offset + done) != count:
                intact = False
                break
            source, end = piece, piece + count
            while source < end:
                # Up to the end of the piece or of the row, whichever is nearer.
                stop, is_kept = min(end, source + row_bytes - in_row), token < len(out)
                shift = _row_address(out, token, slot) + in_row - source
                in_row += stop - source
                while source < stop:
                    data, turn = _load(source), stripe & (_STRIPES_PER_SCRAMBLE - 1)
                    if is_kept:
                        _store_past_cache(source + shift, data)
                    if stripe == last:
                        sums = _accumulate(sums, data, _load(secret + _LAST_KEY))
                    else:
                        sums = _accumulate(sums, data, _load(secret + 8 * turn))
                        if turn == _STRIPES_PER_SCRAMBLE - 1:
                            sums = _scramble(sums, _load(secret + _SCRAMBLE_KEY))
                    source, stripe = source + _STRIPE, stripe + 1
                if in_row == row_bytes:
                    token, in_row = token + 1, 0
        intact = intact and _merge(sums, _load(secret + _MERGE_KEY), size) == block[2]
    _finish_stores()
    return intact


@kernel(array("uint8", 3, writable=True, layout="A"))
def clear(out: NDArray[np.uint8]) -> bool:
    """Fill `out`, [tokens, slots, bytes], with zeros. Return False if it is not aligned."""
    if not _takes(out):
        return False
    for slot in range(out.shape[1]):
        for token in range(len(out)):
            row = _row_address(out, token, slot)
            for address in range(row, row + out.shape[2], _STRIPE):
                _store_past_cache(address, _zeros())
    _finish_stores()
    return True
