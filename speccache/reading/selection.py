"""Maps a choice of fields and layers to the stored columns that hold them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from speccache.errors import UsageError
from speccache.format.fields import FIELD_ALIASES, Column, Field, Layer, columns_of
from speccache.format.target import HeadInfo

_LACKS_NORM = (
    "Its final state is from before the norm, which it does not carry; `speccache convert` with "
    "--model adds that. "
)


@dataclass(frozen=True)
class Output:
    """One key of a sample."""

    field: Field
    columns: tuple[Column, ...]
    #: The slot, if any, that is read from before the final norm and must still pass through it.
    slot_to_normalize: int | None = None


def all_columns(outputs: Mapping[str, Output]) -> list[Column]:
    return [column for output in outputs.values() for column in output.columns]


def select(
    stored: Sequence[Field],
    head: HeadInfo | None,
    fields: Iterable[str] | str | None,
    layers: Iterable[Layer] | None,
) -> dict[str, Output]:
    """Return the outputs by name, or say what the cache lacks."""
    available = {field.name: field for field in stored}
    columns = columns_of(stored)
    has_norm = head is not None and head.norm is not None
    derives_last = (
        "last_hidden" not in available and "last_hidden_prenorm" in available and has_norm
    )
    if derives_last:
        prenorm = available["last_hidden_prenorm"]
        available["last_hidden"] = prenorm.model_copy(update={"name": "last_hidden"})
        columns["last_hidden"] = columns["last_hidden_prenorm"]

    names = _choose_fields(available, fields)
    if layers is not None:
        if "aux_hidden" not in names:
            lacks = "`fields` leaves out" if "aux_hidden" in available else "this cache lacks"
            raise UsageError(f"`layers` selects within aux_hidden, which {lacks}.")
        chosen = _choose_layers(available["aux_hidden"], layers, "last_hidden" in available)
        available["aux_hidden"] = available["aux_hidden"].model_copy(update={"layers": chosen})

    outputs = {}
    for name in names:
        field = available[name]
        column_names = [field.column_name(layer) for layer in field.layers or [None]]
        needs_norm = derives_last and "last_hidden" in column_names
        outputs[name] = Output(
            field,
            tuple(columns[column_name] for column_name in column_names),
            column_names.index("last_hidden") if needs_norm else None,
        )
    return outputs


def _choose_fields(available: dict[str, Field], fields: Iterable[str] | str | None) -> list[str]:
    if fields is None:
        return list(available)
    names = ["input_ids", "loss_mask"]
    for given in fields.replace(",", " ").split() if isinstance(fields, str) else fields:
        for name in (given,) if given in available else FIELD_ALIASES.get(given, (given,)):
            if name not in available:
                lacks_norm = name == "last_hidden" and "last_hidden_prenorm" in available
                raise UsageError(
                    f"This cache has no field {name!r}. It has: {', '.join(available)}. "
                    + (_LACKS_NORM if lacks_norm else "")
                    + "Choose among those, or capture again with other --fields."
                )
            names.append(name)
    return list(dict.fromkeys(names))


def _choose_layers(aux: Field, layers: Iterable[Layer], has_final: bool) -> tuple[Layer, ...]:
    stored = list(dict.fromkeys([*(aux.layers or ()), *(["final"] if has_final else [])]))
    try:
        chosen: tuple[Layer, ...] = tuple(
            "final" if layer == "final" else operator.index(layer) for layer in layers
        )
    except TypeError:
        raise UsageError(f"`layers` takes a list such as {stored}, not {layers!r}.") from None
    if not chosen or len(set(chosen)) < len(chosen):
        raise UsageError(f"`layers` needs at least one layer, and each once; got {list(chosen)}.")
    for layer in chosen:
        if layer not in stored:
            raise UsageError(
                f"This cache has no layer {layer}. It has: {', '.join(map(str, stored))} (layer i "
                "is the output of decoder layer i, from 0). Choose among those, or capture again "
                "with other --layers."
            )
    return chosen
