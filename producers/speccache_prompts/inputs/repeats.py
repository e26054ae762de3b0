"""Data that is given more than once, under whatever names."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from speccache import UsageError
from speccache.plugin import file_sha256
from speccache_prompts.inputs.raw_rows import Part


def data_sha256(file: Path) -> str:
    try:
        return file_sha256(file)
    except OSError as error:
        raise UsageError(
            f"Cannot read {file}: {error.strerror}. Fix it, or leave it out of --data."
        ) from None


def repeated(parts: Sequence[Part]) -> list[str]:
    """Warn, and do not refuse: repeating a file is also a way to give it more weight."""
    # A data set's folder also holds files that are not read, so it counts as a whole.
    units = [part.files for part in parts]
    sizes = [sum(file.stat().st_size for file in unit if file.is_file()) for unit in units]
    alike = Counter(sizes)
    first: dict[tuple[str, ...], Path] = {}
    repeats = []
    for unit, size in zip(units, sizes, strict=True):
        if size and alike[size] > 1:
            content = tuple(map(data_sha256, unit))
            if content in first:
                repeats.append((unit[-1].name, first[content].name))
            first.setdefault(content, unit[-1])
    if not repeats:
        return []
    return [
        f"{len(repeats):,} input(s) repeat an earlier one byte for byte, first {repeats[0][0]} "
        f"(as {repeats[0][1]}), so their rows are captured again. Unless that is meant, give each "
        "once in --data."
    ]
