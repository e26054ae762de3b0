"""Helpers that the exporters of several formats share."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.plugin import ExportSource, Part, within_budget
from speccache_objectives import DraftVocabulary
from speccache_peers.layouts.layers import Layer

#: A resume loses at most about this much work.
SHARD_BYTES = 1 << 30


def json_part(path: str, members: dict[str, Any]) -> Part:
    text = json.dumps(members, indent=2, sort_keys=True) + "\n"
    return Part(path, lambda stream: stream.write(text.encode()))


def sample_parts(source: ExportSource, paths: Sequence[str], write: Any) -> Iterator[Part]:
    """Yield a file for each sample, which `write(sample, stream)` fills."""
    for sample, path in enumerate(paths):
        yield Part(path, partial(write, sample), int(source.lengths[sample]))


def cut_shards(sizes: NDArray[np.int64], most: int) -> list[range]:
    """Group samples in order, so that a group's sizes pass `most` only if it has one sample."""
    groups = within_budget(range(len(sizes)), sizes.tolist().__getitem__, most)
    return [range(group[0], group[-1] + 1) for group in groups]


def shard_parts(
    source: ExportSource, shards: Sequence[range], name: Callable[[int], str], write: Any
) -> Iterator[Part]:
    """Yield a file for each range of samples, which `write(samples, stream)` fills."""
    for number, samples in enumerate(shards):
        tokens = int(source.lengths[samples.start : samples.stop].sum())
        yield Part(name(number), partial(write, samples), tokens)


def write_tensor(stream: BinaryIO, tensor: torch.Tensor) -> None:
    stream.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def save_tensors(members: dict[str, Any], stream: BinaryIO) -> None:
    # torch would save the whole storage behind a view.
    alone = {
        name: value.clone(memory_format=torch.contiguous_format)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in members.items()
    }
    torch.save(alone, stream)


def layer_list(layers: Sequence[Layer]) -> str:
    return ",".join(map(str, layers))


def numbered_layers(source: ExportSource) -> list[int]:
    """Return the chosen layers, for a format in which none can be the state after the norm."""
    layers = [layer for layer in source.dataset.layers if layer != "final"]
    if len(layers) < len(source.dataset.layers):
        remedy = f"Choose the others with --layers {layer_list(layers)}."
        raise source.refuse(
            "has no layer that means final, the state after the norm. "
            + (remedy if layers else "It needs a numbered one among --layers.")
        )
    return layers


def warn_of_order(layers: Sequence[int]) -> list[str]:
    """Use this where the format records no order, so that its trainer cannot check it."""
    warning = (
        f"The files will hold the layers in the order {layer_list(layers)}, and a server gives a "
        f"draft its layers in ascending order. Give --layers {layer_list(sorted(layers))}."
    )
    return [warning] if list(layers) != sorted(layers) else []


def require_no_unnormed_last_layer(source: ExportSource) -> None:
    """Use this where the last layer's number means the hidden state after the norm."""
    target = source.manifest.target
    if target and target.num_layers - 1 in source.dataset.layers:
        raise source.refuse(
            f"takes layer {target.num_layers - 1}, the last, for the state after the final norm, "
            "and here it is the state before. Choose final in its place with --layers, or leave "
            "it out."
        )


def require_three_layers(source: ExportSource) -> None:
    if len(layers := source.dataset.layers) != 3:
        raise source.refuse(
            f"takes exactly three layers, and has {layer_list(layers)}. Choose three with --layers."
        )


def model_name(source: ExportSource) -> str:
    name = source.options.model_name or source.origin.get("model")
    if not name:
        raise source.refuse(
            "records the target's name, which this cache does not. Give it as --model-name, "
            "spelt as in the trainer's config."
        )
    if "; " in name and not source.options.model_name:
        raise source.refuse(
            f"records one name of the target, and this cache's parts have several: {name}. "
            "Choose with --model-name."
        )
    return name


def vocabulary_size(source: ExportSource) -> int:
    manifest = source.manifest
    if manifest.target is not None:
        return manifest.target.vocab_size
    if manifest.tokenizer is None:
        raise source.refuse(
            "needs the size of the vocabulary, which this cache does not record. Give the target "
            "as --model."
        )
    return manifest.tokenizer.size


def supervised_frequencies(source: ExportSource) -> NDArray[np.int64]:
    """Count how often each token is supervised, up to the highest that is."""
    counts = np.zeros(0, np.int64)
    for sample in map(source.tokens, range(len(source))):
        ids = sample["input_ids"][sample["loss_mask"]].numpy()
        if len(ids) and ids.max() >= len(counts):
            counts = np.pad(counts, (0, ids.max() + 1 - len(counts)))
        np.add.at(counts, ids, 1)
    return counts


def checked_draft_size(source: ExportSource) -> int | None:
    size = source.options.draft_vocab_size
    if size is not None and size > vocabulary_size(source):
        raise source.refuse(
            f"takes a --draft-vocab-size of at most the target's {vocabulary_size(source)}."
        )
    return size


def ranked_tokens(source: ExportSource) -> NDArray[np.int64]:
    """Return all ids by falling frequency among supervised tokens. Ties go to the lower id."""
    counts, size = supervised_frequencies(source), vocabulary_size(source)
    return np.argsort(-np.pad(counts[:size], (0, max(0, size - len(counts)))), kind="stable")


def draft_vocabulary(source: ExportSource, size: int) -> DraftVocabulary:
    ids = np.sort(ranked_tokens(source)[:size])
    return DraftVocabulary(torch.from_numpy(ids), vocabulary_size(source))
