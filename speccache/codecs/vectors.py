"""Vectors of 16 numbers for numba's loops, which LLVM maps to the SIMD registers of any machine.

numba widens every integer to 64 bits, and its loops then use a fraction of each register. Here an
operator keeps its vector's dtype and wraps around, and a scalar operand is cast to that dtype.
A kept loop is not renewed when this file changes, so no function here may change its meaning.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

P = ParamSpec("P")
R = TypeVar("R")

LANES = 16


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a helper of kernels that allocates nothing, and so need count no references.

    LLVM inlines it, and specialises it for the arguments that are constant.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    made: Callable[P, R] = njit(error_model="numpy", forceinline=True, **options)(function)
    return made


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")

    @property
    def kind(self) -> int:
        """0 for signed integers, 1 for unsigned ones and booleans, and 2 for floats."""
        if isinstance(self.dtype, types.Float):
            return 2
        return 0 if getattr(self.dtype, "signed", False) else 1


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _spread(context: Any, builder: Any, value: Any, given: Any, wanted: _Vector) -> Any:
    """Return a vector as it is, and a scalar in every lane."""
    if isinstance(given, _Vector):
        return value
    empty = ir.Constant(context.get_value_type(wanted), None)
    lane = context.cast(builder, value, given, wanted.dtype)
    first = builder.insert_element(empty, lane, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), LANES)(None))


def _define(
    function: Any, in_place: Any, build: Callable[..., Any], compares: bool = False
) -> None:
    """Define an operator on a vector and either a vector of its dtype or a scalar."""

    def result(left: Any, right: Any) -> Any:
        if isinstance(left, _Vector) and (right == left or isinstance(right, types.Number)):
            return _Vector(types.boolean) if compares else left
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, other = signature.args
        return build(
            builder, vector, values[0], _spread(context, builder, values[1], other, vector)
        )

    for each in filter(None, (function, in_place)):
        type_callable(each)(lambda context: result)
        lower_builtin(each, _Vector, types.Any)(lower)


def _instruction(*by_kind: str) -> Callable[..., Any]:
    return lambda builder, vector, *values: getattr(builder, by_kind[vector.kind])(*values)


def _comparison(symbol: str) -> Callable[..., Any]:
    compare = _instruction("icmp_signed", "icmp_unsigned", "fcmp_ordered")
    return lambda builder, vector, *values: compare(builder, vector, symbol, *values)


_define(operator.add, operator.iadd, _instruction("add", "add", "fadd"))
_define(operator.sub, operator.isub, _instruction("sub", "sub", "fsub"))
_define(operator.mul, operator.imul, _instruction("mul", "mul", "fmul"))
_define(operator.and_, operator.iand, _instruction("and_", "and_"))
_define(operator.or_, operator.ior, _instruction("or_", "or_"))
_define(operator.lshift, operator.ilshift, _instruction("shl", "shl"))
_define(operator.rshift, operator.irshift, _instruction("ashr", "lshr"))
_define(operator.lt, None, _comparison("<"), compares=True)
_define(operator.gt, None, _comparison(">"), compares=True)


def _intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    made: Callable[..., Any] = intrinsic(define)
    return made


def _address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """For an array, an offset and a count: the address, whether all lanes count, and the bytes."""
    array = signature.args[0]
    at, count = (context.cast(builder, values[n], signature.args[n], types.intp) for n in (1, 2))
    pointer = builder.gep(context.make_array(array)(context, builder, values[0]).data, [at])
    size = builder.mul(count, count.type(array.dtype.bitwidth // 8))
    return pointer, builder.icmp_signed(">=", count, count.type(LANES)), size


@_intrinsic
def load(typing: Any, array: Any, at: Any, count: Any) -> Any:
    """Read from `at` elements past the array's start. Lanes from `count` on are 0, and unread."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, is_whole, size = _address(context, builder, signature, values)
        vector = context.get_value_type(signature.return_type)
        found, spare = (cgutils.alloca_once(builder, vector) for _ in range(2))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(builder.bitcast(pointer, spare.type), align=1), found)
            with part:
                builder.store(vector(None), spare)
                cgutils.raw_memcpy(builder, spare, pointer, size, 1)
                builder.store(builder.load(spare), found)
        return builder.load(found)

    return _Vector(array.dtype)(array, at, count), build


@_intrinsic
def store(typing: Any, array: Any, at: Any, count: Any, vector: Any) -> Any:
    """Write the lanes below `count`, cast to the array's dtype."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, is_whole, size = _address(context, builder, signature, values)
        value = _convert(context, builder, values[3], vector, _Vector(array.dtype))
        spare = cgutils.alloca_once(builder, value.type)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(value, builder.bitcast(pointer, spare.type), align=1)
            with part:
                builder.store(value, spare)
                cgutils.raw_memcpy(builder, pointer, spare, size, 1)
        return context.get_dummy_value()

    return types.none(array, at, count, vector), build


@_intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start to bring an element into the L2 cache. One outside the array does no harm.

    The processor's own prefetcher stops at the end of each page, which a wide row crosses.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        pointer = builder.gep(data, [context.cast(builder, values[1], at, types.intp)])
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.bitcast(pointer, cgutils.voidptr_t), *map(number, (0, 2, 1))])
        return context.get_dummy_value()

    return types.none(array, at), build


@helper
def get(array: Any, row: int, column: int) -> Any:
    """Read a whole vector from a contiguous matrix. In a loop, that is much faster than `load`."""
    return load(array, row * array.shape[1] + column, LANES)


@helper
def put(array: Any, row: int, column: int, vector: Any) -> None:
    store(array, row * array.shape[1] + column, LANES, vector)


def _convert(context: Any, builder: Any, value: Any, given: _Vector, wanted: _Vector) -> Any:
    target, widens = context.get_value_type(wanted), wanted.dtype.bitwidth > given.dtype.bitwidth
    if value.type == target:
        return value
    if wanted.kind == 2:
        return getattr(builder, ("sitofp", "uitofp", "fpext")[given.kind])(value, target)
    return getattr(builder, ("sext", "zext")[given.kind] if widens else "trunc")(value, target)


@_intrinsic
def cast(typing: Any, value: Any, dtype: Any) -> Any:
    """Convert integers to any dtype, or floats to wider ones. A scalar fills every lane."""
    wanted = _Vector(dtype.instance_type)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(value, _Vector):
            return _convert(context, builder, values[0], value, wanted)
        return _spread(context, builder, values[0], value, wanted)

    return wanted(value, dtype), build


@_intrinsic
def view(typing: Any, vector: Any, dtype: Any) -> Any:
    """Take each lane's bits as another dtype of their size."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return _Vector(dtype.instance_type)(vector, dtype), build


@_intrinsic
def where(typing: Any, condition: Any, vector: Any, other: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*values[:2], _spread(context, builder, values[2], other, vector))

    return vector(condition, vector, other), build


def _lanes(builder: Any, vector: Any, numbers: Iterable[int]) -> Any:
    chosen = [ir.IntType(32)(number) for number in numbers]
    return builder.shuffle_vector(
        vector, vector, ir.VectorType(ir.IntType(32), len(chosen))(chosen)
    )


@_intrinsic
def add_products(typing: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add the products of two int16 vectors to the first 8 lanes of an int32 one, two to each."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        products = builder.mul(*(builder.sext(value, values[0].type) for value in values[1:]))
        pairs = builder.add(*(_lanes(builder, products, range(n, LANES, 2)) for n in (0, 1)))
        return _add_to_half(builder, values[0], pairs)

    return sums(sums, left, right), build


@_intrinsic
def add_pairs(typing: Any, sums: Any, vector: Any) -> Any:
    """Add 16-bit lanes, as unsigned, to the first 8 lanes of an int32 vector, two to each."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.VectorType(ir.IntType(32), LANES // 2)
        both = builder.bitcast(values[1], wide)
        pairs = builder.add(builder.and_(both, wide(0xFFFF)), builder.lshr(both, wide(16)))
        return _add_to_half(builder, values[0], pairs)

    return sums(sums, vector), build


@_intrinsic
def two_products(typing: Any, one: Any, other: Any, two: Any, another: Any) -> Any:
    """Return one * other + two * another, from int16 lanes in int32 ones."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.VectorType(ir.IntType(32), 2 * LANES)
        woven = wide([n // 2 + n % 2 * LANES for n in range(2 * LANES)])
        factors = (builder.shuffle_vector(values[n], values[n + 2], woven) for n in (0, 1))
        products = builder.mul(*(builder.sext(factor, wide) for factor in factors))
        return builder.add(*(_lanes(builder, products, range(n, 2 * LANES, 2)) for n in (0, 1)))

    return _Vector(types.int32)(one, other, two, another), build


@_intrinsic
def deinterleave(typing: Any, vector: Any) -> Any:
    """Put the even lanes first. Widening 16-bit lanes then takes only shifts, and no shuffle."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if vector.dtype.bitwidth != 16:
            return _lanes(builder, values[0], [*range(0, LANES, 2), *range(1, LANES, 2)])
        half, wide = (ir.VectorType(ir.IntType(32), count) for count in (LANES // 2, LANES))
        even = builder.bitcast(values[0], half)
        both = builder.shuffle_vector(even, builder.lshr(even, half(16)), wide(list(range(LANES))))
        return builder.trunc(both, values[0].type)

    return vector(vector), build


@_intrinsic
def interleave(typing: Any, vector: Any) -> Any:
    """Undo `deinterleave`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half = LANES // 2
        if vector.dtype.bitwidth != 16:
            return _lanes(builder, values[0], (n // 2 + n % 2 * half for n in range(LANES)))
        wide = builder.zext(values[0], ir.VectorType(ir.IntType(32), LANES))
        even, odd = (_lanes(builder, wide, range(n, n + half)) for n in (0, half))
        return builder.bitcast(builder.or_(even, builder.shl(odd, odd.type(16))), values[0].type)

    return vector(vector), build


def _add_to_half(builder: Any, sums: Any, half: Any) -> Any:
    padded = builder.shuffle_vector(half, half.type(None), sums.type(list(range(LANES))))
    return builder.add(sums, padded)


def _choice(symbol: str) -> Callable[..., Any]:
    compare = _comparison(symbol)
    return lambda builder, vector, *pair: builder.select(compare(builder, vector, *pair), *pair)


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Combine the two halves again and again, which is one order on every machine."""

    def define(typing: Any, vector: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            found = values[0]
            while half := found.type.count // 2:
                halves = (_lanes(builder, found, range(n, n + half)) for n in (0, half))
                found = combine(builder, vector, *halves)
            return builder.extract_element(found, ir.IntType(32)(0))

        return vector.dtype(vector), build

    return _intrinsic(define)


def _lane_by_lane(combine: Callable[..., Any]) -> Callable[..., Any]:
    def define(typing: Any, vector: Any, other: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            second = _spread(context, builder, values[1], other, vector)
            return combine(builder, vector, values[0], second)

        return vector(vector, other), build

    return _intrinsic(define)


minimum, maximum = _lane_by_lane(_choice("<")), _lane_by_lane(_choice(">"))
total = _reduction(_instruction("add", "add", "fadd"))
smallest, largest = _reduction(_choice("<")), _reduction(_choice(">"))


def _call(builder: Any, name: str, result: Any, value: Any) -> Any:
    full_name = f"llvm.{name}.v{LANES}{value.type.element.intrinsic_name}"
    kind = ir.FunctionType(result, [value.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), [value])


@_intrinsic
def nearest(typing: Any, vector: Any) -> Any:
    """Round floats to int32, which must hold them, with ties to even."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rounded = _call(builder, "rint", values[0].type, values[0])
        return builder.fptosi(rounded, context.get_value_type(signature.return_type))

    return _Vector(types.int32)(vector), build


@_intrinsic
def to_bits(typing: Any, condition: Any) -> Any:
    """Return an integer with a bit for each lane, the first lane's lowest."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(condition), build


@_intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.trunc(values[0], ir.IntType(LANES))
        return builder.bitcast(lanes, context.get_value_type(signature.return_type))

    return _Vector(types.boolean)(bits), build
