"""Whether a draft can be trained on a cache: layers, width, vocabulary, tokenizer, mask token."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from speccache.checks.opening import open_samples
from speccache.checks.samples import Samples, load_tokenizer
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


DraftLike = Draft | Mapping[str, Any] | str | os.PathLike[str]


@dataclass
class Fit:
    #: What to give `Dataset` as `layers`.
    layers: tuple[Layer, ...] | None
    misfits: list[str] = field(default_factory=list)
    #: What the draft or the cache says too little about.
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
    fit = judge_fit(samples, as_draft(draft, samples), reporter or Reporter())
    given = () if isinstance(cache, str | os.PathLike) else cache.layers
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
        "config.json of an EAGLE-3, DFlash or DSpark draft, not the target's."
    )


def judge_fit(samples: Samples, draft: Draft, reporter: Reporter) -> Fit:
    fit = Fit(None if draft.layers is None else tuple(draft.layers), stored_layers=samples.layers)
    fit.misfits += _layer_misfits(samples, draft, fit.unchecked)
    fit.misfits += _size_misfits(samples, draft, fit.unchecked)
    fit.misfits += _token_misfits(samples, draft, fit.unchecked)
    if (mask := draft.mask_token_id) is None:
        fit.unchecked.append("mask token: the draft names none")
    elif cause := _mask_fault(samples, draft, mask, fit.unchecked, reporter):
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


def _layer_misfits(samples: Samples, draft: Draft, unchecked: list[str]) -> Iterator[str]:
    if draft.layers is None:
        unchecked.append("layers: the draft names none")
        return
    stored = list(samples.layers)
    if samples.has_final_state and "final" not in stored:
        stored.append("final")
    if lacking := [layer for layer in draft.layers if layer not in stored]:
        wanted = spell_layers(draft.layers)
        note = f" ({draft.layers_note})" if draft.layers_note else ""
        numbers = [layer for layer in draft.layers if layer != "final"]
        near = any(all(n + step in stored for n in numbers) for step in (-1, 1)) and numbers
        yield (
            f"The draft takes layers {wanted}{note}, and the cache lacks {spell_layers(lacking)}: "
            f"it has {spell_layers(stored) or 'none'}. "
            + "They are off by one: a cache's layer i is the output of decoder layer i, from 0. "
            * bool(near)
            + f"Capture with --layers {wanted}, or change the draft's."
        )


def _size_misfits(samples: Samples, draft: Draft, unchecked: list[str]) -> Iterator[str]:
    target = samples.manifest.target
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
    elif (text := samples.tokenizer_json()) is None:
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


def _mask_fault(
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
    if roles := ["pad"] * is_pad + ["EOS"] * any(mask in side.eos_ids for side in sides):
        return f"is the {' and '.join(roles)} token{harm}"
    for number in range(len(samples)):
        if number in samples.avoided:
            continue
        if len(places := np.flatnonzero(samples.column(number, "input_ids") == mask)):
            return (
                f"occurs in the data, first in {samples.label(number)} at token {places[0]}{harm}"
            )
        reporter.progress("mask token", number + 1, len(samples), "samples")
    return None
