"""Names the source of the rows that have none, where the data is several files."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from speccache_prompts.inputs.raw_rows import Part


def default_sources(parts: Sequence[Part]) -> list[str]:
    """Return each part's name, with as many of its folders as tell it from its namesakes."""
    if len({part.location for part in parts}) < 2:
        return []
    namesakes = defaultdict[str, set[str]](set)
    for part in parts:
        namesakes[part.name].add(part.location)
    # A location loses the folders at its start that all its namesakes have too.
    shared = {name: _count_shared_folders(paths) for name, paths in namesakes.items()}
    return [
        part.location.split("/", shared[part.name])[-1]
        if len(namesakes[part.name]) > 1
        else part.name
        for part in parts
    ]


def _count_shared_folders(locations: set[str]) -> int:
    levels = zip(*(location.split("/")[:-1] for location in locations), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
