"""What the draft configs of other trainers expect of a target, in a cache's layer numbering."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from speccache import Draft, UsageError
from speccache.plugin import TargetInfo

_EAGLE_CONFIG_LIST = "eagle_config.eagle_aux_hidden_state_layer_ids"
# Where each trainer lists the target's layers, and what must be added to get a cache's numbers.
# speculators and vLLM count a layer's input; the others count its output, as a cache does.
_LAYER_LISTS = {
    "dflash_config.target_layer_ids": 0,  # DFlash, SpecForge, AngelSlim, Automodel, ModelOpt
    "target_layer_ids": 0,  # DeepSpec, Automodel's DSpark, TorchSpec
    "dspark_target_layer_ids": 0,  # A DSpark draft inside its target's checkpoint
    "aux_hidden_states_layer_ids": 0,  # AngelSlim
    "aux_hidden_states_layers": 0,  # TorchSpec's training setting
    "aux_layer_ids": 0,  # Automodel's training setting
    _EAGLE_CONFIG_LIST: 0,  # SpecForge, SGLang, ModelOpt, TorchSpec
    "eagle_aux_hidden_state_layer_ids": -1,
    "aux_hidden_state_layer_ids": -1,
}
_LIKE_A_LAYER_LIST = re.compile(
    r"(aux|target|captur|feature|hidden_state|eagle).*layer|layer.*(captur|_ids$|_indices$)"
)
_MASK_TOKENS = ("dflash_config.mask_token_id", "mask_token_id", "dspark_noise_token_id")
_BLOCK_DRAFTS = ("dflash", "dflare", "dspark", "domino", "xpress")
_FINAL_STATE_DRAFTS = ("eagle", "mtp", "nextn")
_MAX_LAYERS = 10_000


def read_draft(config: Mapping[str, Any], target: TargetInfo | None) -> Draft | None:
    """Return None if the config is of no draft that is known here."""
    config = {**_section(config, "text_config"), **config}
    lists = _layer_lists(config)
    if (kind := _kind(config, is_listed=bool(lists))) is None:
        return None
    depth, count = _depth_and_count(config, lists)
    eos = (_section(config, "transformer_layer_config") or config).get("eos_token_id")
    draft = Draft(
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
    unknown = [f"{path} {ids}" for path, ids in _unknown_lists(config)]
    if unknown and not lists:
        raise UsageError(
            f"it has {unknown[0]}, and speccache does not know how that key numbers layers. Give "
            "the list as target_layer_ids, in which layer i is the output of decoder layer i, "
            "from 0."
        )
    if kind == "final":
        return replace(draft, layers=("final",), layers_note="it takes the final state alone")
    if not lists:
        return _with_default(draft, config, kind, target.num_layers if target else depth, count)
    layers, note = _agreed_layers(lists, count)
    assumptions = [*_numbering_assumptions(config, lists)]
    assumptions += [f"layers: {entry} is an unknown key, and was not read" for entry in unknown]
    return replace(
        draft,
        layers=layers,
        layers_note=note,
        assumptions=tuple(assumptions),
        last_layer_note=_last_layer_note(config, kind, lists),
    )


def _kind(config: Mapping[str, Any], *, is_listed: bool) -> str | None:
    """Return "eagle3", "block" (DFlash and its kin), "final" (EAGLE-1 and MTP), or None."""
    keys = ("architectures", "speculators_model_type", "model_type")
    names = " ".join(str(config.get(key)) for key in keys).lower()
    switch = _member(config, "eagle_config.use_aux_hidden_state")
    if switch is None:
        switch = config.get("use_aux_hidden_state")
    if switch is not None and not isinstance(switch, bool):
        raise UsageError(f"use_aux_hidden_state is {switch!r}. Make it true or false.")
    if switch is False:
        return "final"
    if any(name in names for name in _BLOCK_DRAFTS) or config.get("dflash_config"):
        return "block"
    if switch or "eagle3" in names or "peagle" in names or config.get("num_aux_hidden_states"):
        return "eagle3"
    if is_listed:
        return "block"
    if any(name in names for name in _FINAL_STATE_DRAFTS):
        return "final"
    # The original EAGLE-3's config differs from a target's by this key alone.
    return "eagle3" if config.get("draft_vocab_size") else None


def _layer_lists(config: Mapping[str, Any]) -> dict[str, list[int]]:
    lists = {}
    for path in _LAYER_LISTS:
        # Engines take an empty list for none, and ModelOpt writes one.
        if (ids := _member(config, path)) not in (None, [], ()):
            if not _is_number_list(ids):
                raise UsageError(f"{path} is {ids!r}. Make it a list of layer numbers.")
            lists[path] = list(ids)
    return lists


def _unknown_lists(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    members = {str(key): value for key, value in config.items()}
    for name, section in config.items():
        if isinstance(section, Mapping) and name != "text_config":
            members |= {f"{name}.{key}": value for key, value in section.items()}
    for path, value in members.items():
        # A draft's config is often a copy of its target's, which has lists of its own.
        is_the_targets = re.search(r"vision|audio|linear_attn|(moe|attn|attention|kv)_", path)
        is_unknown = path not in _LAYER_LISTS and not is_the_targets
        if is_unknown and _LIKE_A_LAYER_LIST.search(path) and _is_number_list(value):
            yield path, value


def _is_number_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and {type(item) for item in value} == {int}


def _is_torchspec(config: Mapping[str, Any]) -> bool:
    has_own_type = config.get("model_type") in ("dflash", "dspark")
    return "target_num_hidden_layers" in config or (has_own_type and "dflash_config" not in config)


def _depth_and_count(
    config: Mapping[str, Any], lists: Mapping[str, list[int]]
) -> tuple[int | None, int | None]:
    """Return the target's depth and the number of layers that the draft takes, where stated."""
    depth = _count(config, "target_num_hidden_layers")
    number = _count(config, "dflash_config.num_target_layers", "num_target_layers")
    count = _count(config, "num_aux_hidden_states")
    # TorchSpec's num_target_layers counts the slots. Everyone else's is the depth.
    if depth is not None:
        return depth, count or (None if number == depth else number)
    if _is_torchspec(config) and all(len(ids) == number for ids in lists.values()):
        return None, count or number
    return number, count


def _agreed_layers(
    lists: Mapping[str, list[int]], count: int | None
) -> tuple[tuple[int, ...], str]:
    found: dict[tuple[int, ...], str] = {}
    for path, ids in lists.items():
        step = _LAYER_LISTS[path]
        counts = ", which counts a layer's input" if step else ""
        found.setdefault(tuple(n + step for n in ids), f"from {path} {ids}{counts}")
    if len(found) > 1:
        raise UsageError(
            f"it lists different layers ({'; '.join(found.values())}). Keep the list that the "
            "draft was trained with."
        )
    ((layers, note),) = found.items()
    if count not in (None, len(layers)):
        raise UsageError(
            f"it lists {len(layers)} layers ({note}), and its num_aux_hidden_states or "
            f"num_target_layers says that it takes {count}. Make the two agree."
        )
    return layers, note


def _numbering_assumptions(
    config: Mapping[str, Any], lists: Mapping[str, list[int]]
) -> Iterator[str]:
    """Some keys are numbered in two ways, and the config does not say which tool wrote it."""
    if len({_LAYER_LISTS[path] for path in lists}) > 1 or "speculators_model_type" in config:
        return
    path = next(iter(lists))
    if _LAYER_LISTS[path]:
        yield (
            f"layers: {path} was assumed to count a layer's input, as in speculators and vLLM. "
            "In the training settings of ModelOpt and SpecForge it counts a layer's output"
        )
    elif path == _EAGLE_CONFIG_LIST and config.get("model_type") == "kimi_k2":
        yield (
            f"layers: {path} was assumed to count a layer's output. TorchSpec adds 1 to it when "
            "it exports a kimi_k2 draft for vLLM"
        )


def _last_layer_note(config: Mapping[str, Any], kind: str, lists: Mapping[str, list[int]]) -> str:
    """Say who takes the last layer on which side of the norm, if the config's writers differ."""
    if "dflash_config.target_layer_ids" in lists:
        return "DFlash and AngelSlim take it after the final norm, and Automodel's DFlash before"
    if "aux_hidden_states_layer_ids" in lists:
        return "AngelSlim takes it after the final norm on transformers, and before on vLLM"
    if "target_layer_ids" in lists and kind == "block" and not _is_torchspec(config):
        return (
            "Automodel takes it after the final norm. DeepSpec writes the same config and trains "
            "on the state before the norm, but refuses to evaluate such a draft"
        )
    return ""


def _with_default(
    draft: Draft, config: Mapping[str, Any], kind: str, depth: int | None, count: int | None
) -> Draft:
    """Give the draft the layers that its trainer takes when the config lists none."""
    layers: tuple[int, ...] | None = None
    if kind == "eagle3" or "speculators_model_type" in config:
        count = count or 3
        if depth and count == 3:
            layers = (1, depth // 2 - 1, depth - 4)
    else:
        count = count or (5 if _is_torchspec(config) else _count(config, "num_hidden_layers"))
        if depth and count == 1:
            layers = (depth // 2,)
        elif depth and count:
            layers = tuple(round(1 + slot * (depth - 4) / (count - 1)) for slot in range(count))
    # On a shallow target the formulas repeat a layer, or name one that it lacks.
    if layers is None or len(set(layers)) < len(layers) or min(layers) < 0 or max(layers) == depth:
        return replace(draft, num_layers=count)
    note = f"the config lists no layers, so the default for a target of {depth} layers was assumed"
    assumption = f"layers: {note}: {','.join(map(str, layers))}"
    return replace(draft, layers=layers, layers_note=note, assumptions=(assumption,))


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


def _count(config: Mapping[str, Any], *paths: str) -> int | None:
    value = _integer(config, *paths)
    if value is not None and not 0 < value <= _MAX_LAYERS:
        raise UsageError(f"{paths[-1]} is {value}. Make it a number from 1 to {_MAX_LAYERS:,}.")
    return value
