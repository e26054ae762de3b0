"""Checks that a draft fits a cache: layers, width, vocabulary, tokenizer and mask token."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from speccache.checks.samples import Samples, load_tokenizer, open_samples
from speccache.entry_points import DRAFTS, load_plugins
from speccache.errors import PreflightError, UsageError
from speccache.foreign.declared import spell_layers
from speccache.format.fields import Layer
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.reporting import Reporter
from speccache.text import read_text

if TYPE_CHECKING:
    from speccache.dataset import Dataset

_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class Draft:
    """What a draft expects of its target. Whatever is None is not checked.

    Attributes:
        layers: The slots of `aux_hidden` that it takes, numbered as a cache does.
        hidden_size: The width of the target's states.
        vocab_size: The rows of the target's embedding.
        draft_vocab_size: How many of the target's tokens it predicts.
        num_target_layers: The target's depth.
        mask_token_id: The token that stands for positions yet to be drafted.
        pad_id, eos_ids: Those that its config names. They count beside the cache's.
        tokens: Its tokenizer's id for each token.
        layers_note: Where `layers` came from, if its config numbers them in another way.
        num_layers: How many layers it takes, if `layers` cannot say which.
        assumptions: What its config leaves open, and what was assumed. They join `Fit.unchecked`.
        last_layer_note: Set if the number of the target's last layer may also mean `final`. It
            says which trainers mean which.
    """

    layers: tuple[Layer, ...] | None = None
    hidden_size: int | None = None
    vocab_size: int | None = None
    draft_vocab_size: int | None = None
    num_target_layers: int | None = None
    mask_token_id: int | None = None
    pad_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    tokens: Mapping[str, int] | None = field(default=None, repr=False)
    layers_note: str = ""
    num_layers: int | None = None
    assumptions: tuple[str, ...] = ()
    last_layer_note: str = ""


DraftLike = Draft | Mapping[str, Any] | str | os.PathLike[str]


@dataclass
class Fit:
    #: What to give `Dataset` as `layers`.
    layers: tuple[Layer, ...] | None
    misfits: list[str] = field(default_factory=list)
    #: What the draft or the cache says too little about, and what was assumed in its place.
    unchecked: list[str] = field(default_factory=list)
    #: The slots of `aux_hidden` as they are stored.
    stored_layers: tuple[Layer, ...] = ()


def check_fit(
    cache: "Dataset | str | os.PathLike[str]", draft: DraftLike, *, reporter: Reporter | None = None
) -> Fit:
    """Raise PreflightError, with every misfit, unless the draft can be trained on the cache.

    `draft` is a `Draft`, a draft's config as a dict, or its config.json or folder.
    """
    samples = open_samples(cache)
    given = () if isinstance(cache, str | os.PathLike) else cache.layers
    fit = find_misfits(samples, as_draft(draft, samples), reporter or Reporter(), given)
    # With another count of slots, the trainer would fail by itself.
    if fit.layers and len(given) == len(fit.layers) and given != fit.layers and not fit.misfits:
        fit.misfits.append(
            f"The draft takes layers {spell_layers(fit.layers)}, and this Dataset gives "
            f"{spell_layers(given)}. Open it with layers={list(fit.layers)}."
        )
    if fit.misfits:
        raise PreflightError("\n  ".join([f"The draft does not fit {samples.name}:", *fit.misfits]))
    return fit


def as_draft(draft: DraftLike, samples: Samples) -> Draft:
    """Ask each plug-in whether it knows the config. Defaults depend on the target's depth."""
    if isinstance(draft, Draft):
        return draft
    name, tokens = "The draft's config", None
    if isinstance(draft, Mapping):
        config = draft
    else:
        path = Path(draft).expanduser()
        file = path / "config.json" if path.is_dir() else path
        name, config = str(file), _read_object(file, "draft config")
        # A config of another name may lie among the files of any model.
        if file.name == "config.json" and (tokenizer := file.with_name("tokenizer.json")).exists():
            text = read_text(tokenizer, what="tokenizer", max_characters=MAX_DOCUMENT_BYTES)
            tokens = dict(load_tokenizer(text, str(tokenizer)).get_vocab())
    target = samples.manifest.target
    for read_draft in load_plugins(DRAFTS, "The draft reader"):
        try:
            found: Draft | None = read_draft(config, target)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        if found is not None:
            return replace(found, tokens=tokens)
    raise UsageError(
        f"{name} is of no draft that speccache knows: it names no layers of a target. Give the "
        "config.json of an EAGLE, DFlash or DSpark draft, not the target's. If it is a draft's, "
        'add the layers that it takes as "target_layer_ids" or, if it takes the final state alone '
        'as EAGLE-1 does, add "use_aux_hidden_state": false.'
    )


def find_misfits(
    samples: Samples, draft: Draft, reporter: Reporter, selected: tuple[Layer, ...] = ()
) -> Fit:
    """`selected` is what a Dataset gives of the stored layers."""
    fit = Fit(None, unchecked=list(draft.assumptions), stored_layers=samples.layers)
    slots = selected or samples.layers
    if draft.layers is None:
        _fit_unlisted_layers(fit, samples, draft.num_layers, slots)
    else:
        _fit_listed_layers(fit, samples, draft, slots)
    fit.misfits += _size_misfits(samples, draft, fit.unchecked)
    fit.misfits += _token_misfits(samples, draft, fit.unchecked)
    if (mask := draft.mask_token_id) is None:
        fit.unchecked.append("mask token: the draft names none")
    elif cause := _mask_problem(samples, draft, mask, fit.unchecked, reporter):
        fit.misfits.append(
            f"The mask token {mask} {cause}. Set mask_token_id to a row of the embedding that no "
            "text uses, such as a reserved token."
        )
    return fit


def _read_object(file: Path, what: str) -> dict[str, Any]:
    text = read_text(file, what=what)
    try:
        members = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"The {what} {file} is not JSON ({error}). Give the config.json that the trainer saves."
        ) from None
    if not isinstance(members, dict):
        raise UsageError(f"The {what} {file} is no JSON object. Give the draft's config.json.")
    return members


def _fit_unlisted_layers(
    fit: Fit, samples: Samples, count: int | None, slots: tuple[Layer, ...]
) -> None:
    if count is None:
        fit.unchecked.append("layers: the draft names none")
    elif count == len(slots):
        fit.layers = slots
        fit.unchecked.append(
            f"layers: the config lists no layers and takes {count}, so the cache's were assumed: "
            + spell_layers(slots)
        )
    elif count < len(slots) and samples.manifest.target is None:
        fit.unchecked.append(
            f"layers: the config lists no layers and takes {count}, and the cache does not state "
            "the depth on which a default depends"
        )
    else:
        fit.misfits.append(
            f"The draft takes {count} layers, and the cache has {len(slots)} "
            f"({spell_layers(slots) or 'none'}). The config lists no layers, and no default gives "
            f'{count} layers of this target. Add the layers that it takes as "target_layer_ids".'
        )


def _fit_listed_layers(fit: Fit, samples: Samples, draft: Draft, slots: tuple[Layer, ...]) -> None:
    target = samples.manifest.target
    depth = target.num_layers if target else draft.num_target_layers
    layers = tuple(draft.layers or ())
    if draft.last_layer_note and depth and (last := depth - 1) in layers:
        is_final = last not in slots and ("final" in slots or last not in samples.layers)
        if is_final:
            layers = tuple("final" if layer == last else layer for layer in layers)
        side = "after the final norm (final)" if is_final else "before the final norm"
        fit.unchecked.append(
            f"layers: layer {last} is the target's last, and was assumed to be the state {side}. "
            + draft.last_layer_note
        )
    fit.layers = layers
    stored = list(samples.layers)
    if samples.has_final_state and "final" not in stored:
        stored.append("final")
    note = f" ({draft.layers_note})" if draft.layers_note else ""
    takes = f"The draft takes layers {spell_layers(layers)}{note}"
    numbers = [layer for layer in layers if layer != "final"]
    if outside := [n for n in numbers if n < -1 or (depth and n >= depth)]:
        held = f"its layers are 0 to {depth - 1}" if depth else "its layers count from 0"
        fit.misfits.append(
            f"{takes}, and the target has no layer {spell_layers(outside)}: {held}. Correct the "
            "draft's list, or give the draft of this target."
        )
    elif len(set(layers)) < len(layers):
        fit.misfits.append(f"{takes}, and a cache gives each layer once. Correct the draft's list.")
    elif lacking := [layer for layer in layers if layer not in stored]:
        near = numbers and any(all(n + step in stored for n in numbers) for step in (-1, 1))
        hint = "They are off by one: a cache's layer i is the output of decoder layer i, from 0. "
        flag = f"--layers {spell_layers(layers)}" if numbers else "--fields last"
        fit.misfits.append(
            f"{takes}, and the cache lacks {spell_layers(lacking)}: it has "
            f"{spell_layers(stored) or 'none'}. {hint if near else ''}Capture with {flag}, or "
            "change the draft's."
        )


def _size_misfits(samples: Samples, draft: Draft, unchecked: list[str]) -> Iterator[str]:
    target = samples.manifest.target
    for name, size in (("width", draft.hidden_size), ("vocabulary", draft.vocab_size)):
        if size is None:
            unchecked.append(f"{name}: the draft does not state it")
    for name, unit, wanted, found in (
        ("width", "wide", draft.hidden_size, samples.width),
        ("depth", "layers deep", draft.num_target_layers, target and target.num_layers),
    ):
        if wanted is not None and found is None:
            unchecked.append(f"{name}: the cache does not state it")
        elif wanted not in (None, found):
            yield (
                f"The draft is for a target that is {wanted:,} {unit}, and the cache's is "
                f"{found:,}. Give the draft and the cache of one target."
            )
    if target is None:
        if draft.vocab_size is not None:
            unchecked.append("vocabulary: the cache does not state it")
        return
    if draft.vocab_size not in (None, target.vocab_size):
        tokenizer = samples.manifest.tokenizer
        padding = tokenizer and draft.vocab_size and draft.vocab_size >= tokenizer.size
        yield (
            f"The draft's vocabulary has {draft.vocab_size:,} rows, and the target's embedding "
            f"{target.vocab_size:,}{' (both hold all its tokens)' if padding else ''}. "
            f"Set vocab_size to {target.vocab_size}, or give the draft of this target."
        )
    if (draft.draft_vocab_size or 0) > target.vocab_size:
        yield (
            f"The draft predicts {draft.draft_vocab_size:,} tokens, and the target has only "
            f"{target.vocab_size:,}. Lower draft_vocab_size."
        )


def _token_misfits(samples: Samples, draft: Draft, unchecked: list[str]) -> Iterator[str]:
    if draft.tokens is None:
        unchecked.append("tokenizer: the draft comes with none")
    elif (text := samples.reader.tokenizer_json()) is None:
        unchecked.append("tokenizer: the cache carries none")
    else:
        cached = load_tokenizer(text, "The cache's tokenizer").get_vocab()
        # Some trainers add their mask token to the tokenizer.
        drafts = {t: n for t, n in draft.tokens.items() if n != draft.mask_token_id or t in cached}
        differing = sorted(
            {token for token, _ in cached.items() ^ drafts.items()},
            key=lambda token: (cached[token] if token in cached else drafts[token], token),
        )
        if differing:
            examples = "; ".join(
                f"{token!r} is {cached.get(token, 'missing')} in the cache and "
                f"{drafts.get(token, 'missing')} in the draft"
                for token in differing[:_EXAMPLES]
            )
            yield (
                f"The draft's tokenizer differs from the cache's in {len(differing)} of "
                f"{len(cached.keys() | drafts.keys())} tokens: {examples}. Choose a draft that "
                "shares the target's tokenizer, or train a new one with the cache's "
                "(Dataset.tokenizer_json)."
            )


def _mask_problem(
    samples: Samples, draft: Draft, mask: int, unchecked: list[str], reporter: Reporter
) -> str | None:
    target, tokenizer = samples.manifest.target, samples.manifest.tokenizer
    rows = target.vocab_size if target else draft.vocab_size
    if mask < 0 or (rows is not None and mask >= rows):
        return "is outside the vocabulary"
    harm = ", so the draft could not tell it from a masked position"
    if tokenizer is None and (draft.pad_id is None or not draft.eos_ids):
        unchecked.append("mask token against pad and EOS: the cache does not state them")
    # A trainer pads with what its config names, which need not be the tokenizer's choice.
    sides = [draft, tokenizer or draft]
    is_pad = any(mask == side.pad_id for side in sides)
    is_eos = any(mask in side.eos_ids for side in sides)
    if roles := [role for role, has_role in (("pad", is_pad), ("EOS", is_eos)) if has_role]:
        return f"is the {' and '.join(roles)} token{harm}"
    for number in range(len(samples)):
        if number in samples.skipped:
            continue
        if len(found := np.flatnonzero(samples.column(number, "input_ids") == mask)):
            sample = samples.reader.label(number)
            return f"occurs in the data, first in {sample} at token {found[0]}{harm}"
        reporter.progress("mask token", number + 1, len(samples), "samples")
    return None
