"""What the draft configs of other trainers expect of a target, in a cache's layer numbering."""

from collections.abc import Mapping
from typing import Any, Literal

from speccache import Draft, UsageError
from speccache.plugin import TargetInfo

# Where each trainer lists the target's layers, and what must be added to get a cache's numbers.
# speculators and vLLM count a layer's input; the others count its output, as a cache does.
_LAYER_LISTS = {
    "dflash_config.target_layer_ids": 0,  # DFlash, SpecForge
    "target_layer_ids": 0,  # DeepSpec
    "dspark_target_layer_ids": 0,  # A DSpark draft inside its target's checkpoint
    "eagle_config.eagle_aux_hidden_state_layer_ids": 0,  # SpecForge, SGLang
    "eagle_aux_hidden_state_layer_ids": -1,
    "aux_hidden_state_layer_ids": -1,
}
_MASK_TOKENS = ("dflash_config.mask_token_id", "mask_token_id", "dspark_noise_token_id")


def read_draft(config: Mapping[str, Any], target: TargetInfo | None) -> Draft | None:
    """Return None if the config is of no draft that is known here."""
    config = {**_section(config, "text_config"), **config}
    kind = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    stated = _stated_layers(config)
    if not stated and not any(n in kind for n in ("eagle", "dflash", "dspark", "domino", "mtp")):
        return None
    depth = _integer(config, "num_target_layers")
    layers, note = stated or _default_layers(config, kind, target.num_layers if target else depth)
    eos = (_section(config, "transformer_layer_config") or config).get("eos_token_id")
    return Draft(
        layers=layers,
        layers_note=note,
        hidden_size=_integer(
            config, "target_hidden_size", "transformer_layer_config.hidden_size", "hidden_size"
        ),
        vocab_size=_integer(config, "transformer_layer_config.vocab_size", "vocab_size"),
        draft_vocab_size=_integer(config, "draft_vocab_size"),
        num_target_layers=depth,
        mask_token_id=_integer(config, *_MASK_TOKENS),
        pad_id=_integer(config, "transformer_layer_config.pad_token_id", "pad_token_id"),
        eos_ids=tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,),
    )


def _stated_layers(config: Mapping[str, Any]) -> tuple[tuple[int, ...], str] | None:
    found: dict[tuple[int, ...], str] = {}
    for path, step in _LAYER_LISTS.items():
        if (ids := _member(config, path)) is None:
            continue
        if not isinstance(ids, list | tuple) or not ids or any(type(n) is not int for n in ids):
            raise UsageError(f"{path} is {ids!r}. Make it a list of layer numbers.")
        counts = ", which counts a layer's input" * bool(step)
        found.setdefault(tuple(n + step for n in ids), f"from {path} {list(ids)}{counts}")
    if len(found) > 1:
        raise UsageError(
            f"it lists different layers ({'; '.join(found.values())}). Keep the list that the "
            "draft was trained with."
        )
    return next(iter(found.items()), None)


def _default_layers(
    config: Mapping[str, Any], kind: str, depth: int | None
) -> tuple[tuple[int | Literal["final"], ...] | None, str]:
    uses_aux = _member(config, "eagle_config.use_aux_hidden_state") is not False
    if "mtp" in kind or ("eagle" in kind and not (uses_aux and _is_eagle3(kind))):
        return ("final",), "it takes the final state alone"
    note = f"its config lists none, so the default for {depth} layers"
    if depth is None:
        return None, ""
    if "eagle" in kind or "speculators_model_type" in config:
        return (1, depth // 2 - 1, depth - 4), note
    count = _integer(config, "num_hidden_layers")
    if count is None or not 0 < count <= depth:
        return None, ""
    if count == 1:
        return (depth // 2,), note
    return tuple(round(1 + slot * (depth - 4) / (count - 1)) for slot in range(count)), note


def _is_eagle3(kind: str) -> bool:
    return "eagle3" in kind or "peagle" in kind


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name)
    if section is not None and not isinstance(section, Mapping):
        raise UsageError(f"{name} is {section!r}. Make it an object.")
    return section or {}


def _member(config: Mapping[str, Any], path: str) -> Any:
    section, _, name = path.rpartition(".")
    return (_section(config, section) if section else config).get(name)


def _integer(config: Mapping[str, Any], *paths: str) -> int | None:
    """Return the first of these members that is set."""
    for path in paths:
        if (value := _member(config, path)) is not None:
            if type(value) is not int:
                raise UsageError(f"{path} is {value!r}. Make it a whole number.")
            return value
    return None
