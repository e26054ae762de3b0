"""What each `--data` names: a file, a folder, a glob, a data set or a cache."""

import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from speccache import CaptureSettings, UsageError
from speccache_prompts.inputs.cache import CacheInput
from speccache_prompts.inputs.data_file import DataFile
from speccache_prompts.inputs.data_set import DataSetSplit
from speccache_prompts.inputs.raw_rows import Input, Part

_DATA_NAME = re.compile(r"\.((jsonl?|ndjson)(\.(gz|gzip|zst|zstd))?|parquet|arrow|feather)$", re.I)
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|readme.*|licen[cs]e.*|.*\.md", re.I
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]+)?")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])", re.I)
_SLICE = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def locate(settings: CaptureSettings) -> tuple[list[Input], list[str]]:
    """Return the inputs in the order of the flags, and warnings. Reads no row."""
    inputs, warnings = list[Input](), list[str]()
    cache = Path(settings.out).expanduser().resolve()
    for given in settings.data:
        is_file_url = "://" in given and _DATA_NAME.search(given)
        if not is_file_url and (cached := CacheInput.at(given)):
            inputs.append(_sliced([cached], settings.split, "train", given))
            continue
        if "://" in given:
            raise UsageError(
                f"--data {given} is a URL, and holds no cache. Download it and give the file, or "
                "name a data set on the hub as owner/name."
            )
        path, split = Path(given).expanduser(), settings.split
        if path.is_dir() and split and not _saved_by_datasets(path):
            if cache.is_relative_to(path.resolve()):
                raise UsageError(f"--out lies within the data set {given}. Choose one outside it.")
            inputs.append(Input([DataSetSplit(str(path), split, sorted(_walk(path, cache)))]))
        elif not path.exists() and _is_hub_name(given, split):
            inputs.append(Input([DataSetSplit(given, split)]))
        else:
            name = "train"
            if split and (path / "dataset_dict.json").exists():
                name = split.partition("[")[0]
                if not (path / name).is_dir():
                    names = sorted(entry.name for entry in path.iterdir() if entry.is_dir())
                    raise UsageError(f"{given} has no split {name!r}. Give --split one of {names}.")
                path /= name
            files = _files(path, cache, warnings)
            warnings += [
                f"{file.name} is empty, so it may be truncated. Fetch or export it again."
                for file in files
                if file.path.is_file() and not file.path.stat().st_size
            ]
            inputs.append(_sliced(files, split, name, given))
    return inputs, warnings


def _saved_by_datasets(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def _is_hub_name(given: str, split: str | None) -> bool:
    """A mistyped path should be called one, and not be sent to the hub."""
    if not _HUB_NAME.fullmatch(given) or _DATA_NAME.search(given):
        return False
    if given.lower().endswith((".txt", ".csv", ".gz", ".zst")):
        return False
    owner, slash, _ = given.partition("/")
    return bool(split) or (bool(slash) and not Path(owner).is_dir())


def _files(path: Path, cache: Path, warnings: list[str]) -> list[DataFile]:
    if path.is_file():
        return [DataFile(path, path.name)]
    if path.is_dir():
        root, candidates = path, list(_walk(path, cache))
    elif path.exists():
        raise UsageError(
            f"{path} is a pipe or a device, and data is read twice. Save it to a file."
        )
    elif glob.has_magic(str(path)):
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        candidates = [
            file
            for match in matches
            if not match.resolve().is_relative_to(cache)
            for file in (_walk(match, cache) if match.is_dir() else [match])
        ]
    elif "," in str(path):
        raise UsageError(f"--data {path}: no such file or folder. For several, repeat --data.")
    else:
        raise UsageError(
            f"--data {path}: no such file or folder. Check the path; for a data set on the hub, "
            "give its name and --split."
        )
    for file in sorted(candidates):
        if file.name == "manifest.json" and CacheInput.at(str(file.parent)):
            raise UsageError(
                f"--data {path} includes the cache {file.parent}, whose files are not rows. Name "
                "each cache with a --data of its own, or move it out of the data."
            )
    names = sorted(
        {file.relative_to(root) for file in candidates if not _NOT_DATA.fullmatch(file.name)}
    )
    files = [DataFile(root / n, n.as_posix()) for n in names if _DATA_NAME.search(n.name)]
    if not files:
        raise UsageError(
            f"--data {path} holds or matches no .jsonl, .json, .parquet or .arrow file (JSON may "
            "end in .gz or .zst). Check the path, or name each file with a --data of its own."
        )
    if skipped := [name for name in names if not _DATA_NAME.search(name.name)]:
        warnings.append(
            f"{len(skipped):,} file(s) beside the data were not read, such as {skipped[0]}. "
            "If one holds rows, name it with a --data of its own."
        )
    held_out = [file.name for file in files if _HELD_OUT.search(file.name)]
    if 0 < len(held_out) < len(files):
        warnings.append(
            f"The data includes {held_out[0]}, which looks held out. To leave it out, give "
            "--split or a narrower glob."
        )
    return files


def _walk(folder: Path, cache: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real == cache or real in above:
        return
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise UsageError(
            f"Cannot list {folder}: {error.strerror}. Make it readable, or move it out of the data."
        ) from None
    for entry in entries:
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _walk(entry, cache, (*above, real))
        elif entry.is_file() or not entry.exists():
            yield entry  # A broken link too, so that it is named and not passed over.


def _sliced(parts: Sequence[Part], split: str | None, name: str, given: str) -> Input:
    if not split:
        return Input(parts)
    match = _SLICE.fullmatch(split.replace(" ", ""))
    if not match or match[1] != name:
        raise UsageError(
            f"--split {split} does not fit {given}, whose rows are the one split {name!r}. "
            f"Leave --split out, or give a range such as {name}[4096:] or {name}[:10%]."
        )
    return Input(parts, (match[2], match[3]))
