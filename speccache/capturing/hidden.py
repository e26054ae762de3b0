"""Turns --fields and --layers into the fields of hidden states, for every engine."""

from collections.abc import Mapping

from pydantic import JsonValue

from speccache.capturing.settings import CaptureSettings
from speccache.errors import UsageError
from speccache.format.fields import HIDDEN_FIELDS, Field, FloatType, Layer
from speccache.format.target import TargetInfo

_DEFAULT_LAYERS = 5


def default_layers(num_layers: int) -> tuple[int, ...]:
    """Spread five layers from the second to the third last, as DSpark and DFlash drafts take."""
    first, last = (1, num_layers - 3) if num_layers >= 8 else (0, num_layers - 1)
    steps = _DEFAULT_LAYERS - 1
    spread = (
        first + (2 * step * (last - first) + steps) // (2 * steps) for step in range(steps + 1)
    )
    return tuple(dict.fromkeys(spread))


def hidden_fields(
    settings: CaptureSettings,
    target: TargetInfo,
    dtype: FloatType,
    *,
    aux_attributes: Mapping[str, JsonValue] | None = None,
) -> list[Field]:
    """Return the hidden states that the settings ask for, checked against the target's depth."""
    names = set(settings.fields)
    layers = None
    if "aux_hidden" in names:
        layers = default_layers(target.num_layers) if settings.layers is None else settings.layers
        _check_layers(layers, target.num_layers)
        if "final" in layers:
            names.add("last_hidden")
    elif settings.layers is not None:
        raise UsageError("--layers chooses the layers of the field aux: add aux to --fields.")
    return [
        Field(
            name=name,
            dtype=dtype,
            shape=(target.hidden_size,),
            layers=layers if name == "aux_hidden" else None,
            attributes=dict(aux_attributes or {}) if name == "aux_hidden" else {},
        )
        for name in HIDDEN_FIELDS
        if name in names
    ]


def _check_layers(layers: tuple[Layer, ...], num_layers: int) -> None:
    if not set(layers) - {"final"}:
        raise UsageError(
            "--layers needs a layer's number. For the final state alone, give --fields last."
        )
    for position, layer in enumerate(layers):
        if layer in layers[:position]:
            raise UsageError(f"--layers lists {layer} twice. List each layer once.")
        if layer != "final" and not -1 <= layer < num_layers:
            raise UsageError(
                f"--layers {layer} is outside this model, which has {num_layers} layers. Layer i "
                f"is the output of decoder layer i, from 0 to {num_layers - 1}; -1 is the "
                "embedding's output, and 'final' the state after the final norm."
            )
