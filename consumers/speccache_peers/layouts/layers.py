"""Refuses a choice of layers that a peer's draft would never be given in serving."""

from collections.abc import Iterable
from typing import Literal

from speccache.plugin import Layout

Layer = int | Literal["final"]


def ascending(layers: Iterable[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: float("inf") if layer == "final" else layer)


def require_numbered(layout: Layout) -> None:
    if "final" in layout.dataset.layers:
        others = [layer for layer in layout.dataset.layers if layer != "final"]
        raise layout.refusal(
            "has no layer id for 'final', the state after the norm. Open the Dataset with the "
            f"draft's layers alone, such as layers={others or _stored(layout)}."
        )


def require_ascending(layout: Layout) -> None:
    layers = list(layout.dataset.layers)
    if layers != ascending(layers):
        raise layout.refusal(
            f"takes layers in ascending order, and this Dataset has {layers}. "
            f"Open it with layers={ascending(layers)}."
        )


def require_three(layout: Layout) -> None:
    layers, target = list(layout.dataset.layers), layout.dataset.manifest.target
    if len(layers) == 3:
        return
    stored = _stored(layout)
    remedy = (
        f"Open it with `layers` set to three of {stored}, as in the draft's config."
        if len(stored) >= 3
        else "Capture again with three --layers."
    )
    if target and target.num_layers >= 8:
        usual = [1, target.num_layers // 2 - 1, target.num_layers - 4]
        lacking = " and ".join(str(layer) for layer in usual if layer not in stored)
        remedy += f" The trainer's default is {usual}"
        remedy += f", of which this cache lacks {lacking}." if lacking else "."
    raise layout.refusal(f"takes exactly three layers, and this Dataset has {layers}. {remedy}")


def _stored(layout: Layout) -> list[int]:
    aux = layout.dataset.manifest.field("aux_hidden")
    return sorted(layer for layer in (aux and aux.layers) or () if layer != "final")
