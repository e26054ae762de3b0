"""A split of a data set, on the hub or in a folder, loaded by the `datasets` library."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from speccache import UsageError
from speccache.plugin import file_sha256, require_extra
from speccache_prompts.errors import first_line
from speccache_prompts.inputs.raw_rows import RawRow
from speccache_prompts.inputs.tables import BATCH_ROWS, table_rows


class DataSetSplit:
    """`location` is a folder with `folder_files`, or a hub name, or `name:configuration`."""

    def __init__(
        self, location: str, split: str | None, folder_files: list[Path] | None = None
    ) -> None:
        self._folder_files = folder_files
        self._location = location
        self.location = location if folder_files is None else str(Path(location).resolve())
        self.name = location if folder_files is None else Path(self.location).name
        self._split = split or "train"
        # A mistyped path can look like a hub name, and then the extra is no remedy.
        what = f"No path {location} exists, and the hub" if folder_files is None else "--split"
        require_extra("hub-data", what)

    @property
    def files(self) -> list[Path]:
        if self._folder_files is not None:
            return self._folder_files
        return [Path(entry["filename"]) for entry in self._rows.cache_files]

    def raw_rows(self) -> Iterator[RawRow]:
        local = self._folder_files is not None
        name = self._split if local else f"{self._location} {self._split}"
        return table_rows(self._rows.with_format("arrow").iter(BATCH_ROWS), name)

    @cached_property
    def _rows(self) -> Any:
        """The split as memory-mapped Arrow files, which the library fetches once per machine."""
        import datasets

        local = self._folder_files is not None
        name, _, configuration = self._location.partition(":")
        options = {}
        if local:
            # The library tells a changed file by its time alone, and would serve the old rows.
            content = hashlib.sha256("".join(map(file_sha256, self.files)).encode()).hexdigest()
            cache = Path(datasets.config.HF_DATASETS_CACHE, f"speccache-{content[:16]}")
            name, configuration, options = self._location, "", {"cache_dir": str(cache)}
        try:
            rows = datasets.load_dataset(
                name, configuration or None, split=self._split, keep_in_memory=False, **options
            )
        except Exception as error:  # It raises the errors of all that it calls.
            cause = first_line(error.__cause__ or error).removesuffix(".")
            what = "The folder" if local else "No such path exists, and the hub's data set"
            raise UsageError(
                f"{what} {self._location} did not load with split {self._split!r}: {cause}. Check "
                "--data and --split, or give the files themselves. A configuration is named as "
                "owner/name:configuration; a gated data set needs `hf auth login`."
            ) from None
        for column, feature in rows.features.items():
            if re.search(r"\b(Image|Audio|Video|Pdf)\(", repr(feature)):
                raise UsageError(
                    f"{self._location} holds images, audio or video in its column {column!r}, "
                    "and only text can be captured. Export the rows that are text alone."
                )
        return rows
