"""Short vectors for numba's loops, which LLVM compiles to whatever SIMD the processor has.

numba vectorises long loops by itself, but spends most of a short one on checks. A vector's
operators work lane by lane and never widen, and a number beside a vector takes the vector's type.
After a change here, delete the kept loops in `__pycache__`, which numba would not renew.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.core.cgutils import ir
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16


class Vector(numba.types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), LANES))


register_model(Vector)(_Model)
_MASK = Vector(numba.boolean)


def _primitive(typer: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """From a function of its arguments' types that gives its result's type, and its code."""

    def define(context: Any, *kinds: Any) -> Any:
        result, emit = typer(*kinds)
        return result(*kinds), lambda target, builder, _, values: emit(target, builder, *values)

    by_count = {
        1: lambda context, a: define(context, a),
        2: lambda context, a, b: define(context, a, b),
        3: lambda context, a, b, c: define(context, a, b, c),
    }
    return intrinsic(by_count[typer.__code__.co_argcount])


def _spread(target: Any, builder: Any, value: Any, kind: Any, to: Vector) -> Any:
    if isinstance(kind, Vector):
        assert kind == to
        return value
    empty, zeros = target.get_constant_undef(to), ir.VectorType(cgutils.int32_t, LANES)(None)
    first = builder.insert_element(
        empty, target.cast(builder, value, kind, to.dtype), cgutils.int32_t(0)
    )
    return builder.shuffle_vector(first, empty, zeros)


def _call(builder: Any, name: str, result: Any, vector: Any) -> Any:
    element = vector.type.element
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(result, [vector.type]),
        f"llvm.{name}.v{LANES}{element.intrinsic_name}",
    )
    return builder.call(function, [vector])


def _address(target: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    first = builder.gep(target.make_array(kind)(target, builder, array).data, [start])
    return builder.bitcast(first, target.get_value_type(Vector(kind.dtype)).as_pointer())


@_primitive
def load(array: Any, start: Any) -> Any:
    """`start` counts elements in memory from the array's first, whatever its shape."""
    return Vector(array.dtype), lambda t, b, *at: b.load(_address(t, b, array, *at), align=1)


@_primitive
def store(array: Any, start: Any, vector: Any) -> Any:
    assert vector.dtype == array.dtype

    def emit(target: Any, builder: Any, into: Any, at: Any, value: Any) -> None:
        builder.store(value, _address(target, builder, array, into, at), align=1)

    return numba.none, emit


@_primitive
def where(mask: Any, one: Any, other: Any) -> Any:
    kind = one if isinstance(one, Vector) else other

    def emit(t: Any, b: Any, chosen: Any, x: Any, y: Any) -> Any:
        return b.select(chosen, _spread(t, b, x, one, kind), _spread(t, b, y, other, kind))

    return kind, emit


@_primitive
def view(vector: Any, dtype: Any) -> Any:
    kind = Vector(dtype.instance_type)
    return kind, lambda t, b, value, _: b.bitcast(value, t.get_value_type(kind))


@_primitive
def convert(vector: Any, dtype: Any) -> Any:
    """Between integers of two widths, or between floats and signed integers, to the nearest."""
    old, kind = vector.dtype, Vector(dtype.instance_type)

    def emit(target: Any, builder: Any, value: Any, _: Any) -> Any:
        to = target.get_value_type(kind)
        if old == numba.float32:
            return builder.fptosi(_call(builder, "rint", value.type, value), to)
        if kind.dtype == numba.float32:
            return builder.sitofp(value, to)
        if kind.dtype.bitwidth < old.bitwidth:
            return builder.trunc(value, to)
        return builder.sext(value, to) if old.signed else builder.zext(value, to)

    return kind, emit


@_primitive
def magnitude(vector: Any) -> Any:
    return vector, lambda t, b, value: _call(b, "fabs", value.type, value)


@_primitive
def largest(vector: Any) -> Any:
    """Of signed integers."""
    return vector.dtype, lambda t, b, v: _call(b, "vector.reduce.smax", v.type.element, v)


@_primitive
def total(vector: Any) -> Any:
    """Of integers."""
    return vector.dtype, lambda t, b, v: _call(b, "vector.reduce.add", v.type.element, v)


@_primitive
def to_bits(mask: Any) -> Any:
    """Return an integer with a bit for each lane, the first lane's lowest."""
    return numba.int64, lambda t, b, m: b.zext(b.bitcast(m, ir.IntType(LANES)), ir.IntType(64))


@_primitive
def from_bits(bits: Any) -> Any:
    return _MASK, lambda t, b, n: b.bitcast(b.trunc(n, ir.IntType(LANES)), t.get_value_type(_MASK))


def _define(function: Any, of_floats: str, of_signed: str, of_unsigned: str, *sign: str) -> None:
    """Define an operator whose left side is a vector. A comparison has its sign."""

    def result(left: Any, right: Any) -> Any:
        return (_MASK if sign else left) if isinstance(left, Vector) else None

    def emit(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = signature.args
        of_integers = of_signed if getattr(left.dtype, "signed", False) else of_unsigned
        instruction = getattr(builder, of_floats if left.dtype == numba.float32 else of_integers)
        return instruction(*sign, values[0], _spread(target, builder, values[1], right, left))

    type_callable(function)(lambda context: result)
    lower_builtin(function, Vector, numba.types.Any)(emit)


_define(operator.add, "fadd", "add", "add")
_define(operator.sub, "fsub", "sub", "sub")
_define(operator.mul, "fmul", "mul", "mul")
_define(operator.and_, "", "and_", "and_")
_define(operator.or_, "", "or_", "or_")
_define(operator.lshift, "", "shl", "shl")
_define(operator.rshift, "", "ashr", "lshr")
_define(operator.lt, "fcmp_ordered", "icmp_signed", "icmp_unsigned", "<")
_define(operator.gt, "fcmp_ordered", "icmp_signed", "icmp_unsigned", ">")
