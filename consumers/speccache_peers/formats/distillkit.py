"""DistillKit's compressed log-probabilities: Parquet files with a top-k row for each token."""

import bisect
import contextlib
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import yaml
from numpy.typing import NDArray

from speccache import UsageError
from speccache.plugin import (
    DamagedFileError,
    ForeignCache,
    ForeignFolder,
    Problem,
    TokenizerInfo,
    UnusableCacheError,
)
from speccache_peers.formats.distillkit_codec import CompressionConfig, decode_values, unpack_bits
from speccache_peers.formats.parquet_rows import ParquetRows
from speccache_peers.formats.reading import (
    UnknownKindError,
    arrow_errors,
    first_files,
    first_readable,
    gap_problem,
    gaps,
    not_recognised,
    numeric_columns,
    read_document,
    require_file,
    require_files,
    token_fields,
    topk_fields,
)

CONFIG = "compression_config.yaml"
_NUMBERED = re.compile(r"data_([0-9]{1,12})\.parquet")
# The columns of ids and of values.
PACKED = ("bytepacked_indices", "compressed_logprobs")
_PLAIN = ("token_ids", "top_values")
_PROBED_ROWS = 64


def shard_name(number: int) -> str:
    return f"data_{number}.parquet"


def recognizes(folder: ForeignFolder) -> bool:
    if CONFIG in folder.glance:
        return True
    for name in first_files(folder, ".parquet")[:1]:
        try:
            columns = set(_footer(folder, name).schema.to_arrow_schema().names)
        except DamagedFileError:
            return False
        return bool(columns & {PACKED[1], _PLAIN[1], "packed_indices"})
    return False


def _footer(folder: ForeignFolder, name: str) -> Any:
    with arrow_errors(name, "is truncated or damaged"):
        return pq.read_metadata(require_file(folder.path, name))


def _parse_yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


class DistillKitCache(ForeignCache):
    prefers_order = True

    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        self.files = folder.find(".parquet")
        require_files(folder, self.files, ".parquet file")
        numbers = [int(match[1]) for match in map(_NUMBERED.fullmatch, self.files) if match]
        self.omissions += [gap_problem(shard_name(a), a, b) for a, b in gaps(numbers)]
        self._groups: list[tuple[str, int]] = []
        self._starts = [0]
        self._columns = self._list_row_groups()
        self.ids = list(map(str, range(self._starts[-1])))
        self._tokens = ParquetRows(folder.path, ["input_ids"], 256)
        self._values = ParquetRows(folder.path, self._columns, 4)
        self._config = None
        attributes: dict[str, Any] = {"kind": "raw", "rows": "all"}
        if self._columns == PACKED:
            self._config = config = read_document(folder, CONFIG, CompressionConfig, _parse_yaml)
            self.files = [CONFIG, *self.files]
            self.tokenizer, self._width = TokenizerInfo(size=config.d), config.k
            if not config.is_exact:
                attributes["lossy"] = True
        else:
            self._width = first_readable(folder, len(self.ids), self._plain_width)
        self.fields = topk_fields(self._width, attributes)
        self._pad_id = None if folder.export else folder.declared.pad_id
        if not folder.export:
            self._check_pad_id()
            self.warnings.append("DistillKit stores no loss mask, so every token is supervised.")

    def _check_pad_id(self) -> None:
        endings: Counter[int] = Counter()
        for sample in range(min(len(self.ids), _PROBED_ROWS)):
            with contextlib.suppress(DamagedFileError):
                endings.update(self._ids(sample)[-1:].tolist())
        seen = "".join(
            f" Of its first {endings.total()} samples, {count} end in token {token}."
            for token, count in endings.most_common(1)
        )
        if self._pad_id is None:
            raise UsageError(
                f"{self.folder.name} does not record the pad token that DistillKit's sampler "
                f"appends. Give the tokenizer's pad id as --pad-id (pad_id= in Python).{seen}"
            )
        if not endings[self._pad_id] and max(endings.values(), default=0) > endings.total() / 2:
            self.warnings.append(f"{self.folder.name} may have another pad token.{seen}")

    def _list_row_groups(self) -> tuple[str, str]:
        """List the readable files' row groups, and return the columns that they have."""
        wanted, damaged, unknown = None, [], None
        for name in self.files:
            try:
                footer = _footer(self.folder, name)
                schema = footer.schema.to_arrow_schema()
                columns = set(schema.names)
                self._refuse_unsupported(columns)
                wanted = wanted or next((c for c in (PACKED, _PLAIN) if columns >= set(c)), None)
                if wanted is None or not columns >= {"input_ids", *wanted}:
                    raise UnknownKindError(name, f"has the columns {', '.join(schema.names)}")
                self.unread.update(numeric_columns(schema) - {"input_ids", *wanted})
            except DamagedFileError as error:
                unknown = error if isinstance(error, UnknownKindError) else unknown
                damaged.append(Problem(error.file, error.cause))
                continue
            for group in range(footer.num_row_groups):
                self._groups.append((name, group))
                self._starts.append(self._starts[-1] + footer.row_group(group).num_rows)
        self.omissions += damaged
        if unknown and not self._groups:
            raise not_recognised(self.folder, unknown)
        if wanted is None or not self._starts[-1]:
            first = f" {damaged[0]}." if damaged else ""
            raise UnusableCacheError(
                f"{self.folder.name} has no readable sample.{first} Restore its files.",
                self.omissions,
            )
        if len(damaged) / len(self.files) > self.folder.declared.max_reject_rate:
            self.refusal = (
                f"{len(damaged):,} of the {len(self.files):,} files of {self.folder.name} cannot "
                f"be read. The first: {damaged[0]}. Restore them or, to go on without them, "
                "give `speccache convert` a higher --max-reject-rate (max_reject_rate= in Python)."
            )
        return wanted

    def _refuse_unsupported(self, columns: set[str]) -> None:
        if "packed_indices" in columns:
            raise UsageError(
                f"{self.folder.name} has DistillKit's legacy layout, whose values may be logits "
                "and not log-probabilities. Sample again with a current DistillKit."
            )
        if "attention_mask" in columns:
            raise UsageError(
                f"{self.folder.name} has been packed, so its rows are no longer samples. Give the "
                "folder that DistillKit's sampler wrote."
            )

    def _locate(self, sample: int) -> tuple[str, int, int]:
        number = bisect.bisect_right(self._starts, sample) - 1
        return *self._groups[number], sample - self._starts[number]

    def file_of(self, sample: int) -> str:
        return self._locate(sample)[0]

    def _plain_width(self, sample: int) -> int:
        location = self._locate(sample)
        row = self._values.row(*location)
        width = _matrix(location[0], row[_PLAIN[0]], None).shape[1]
        _matrix(location[0], row[_PLAIN[1]], width, "f")
        if not 0 < width < 1 << 16:
            raise DamagedFileError(location[0], f"has top-k rows of {width} slots")
        return int(width)

    def _ids(self, sample: int) -> NDArray[np.int64]:
        name, *_ = location = self._locate(sample)
        ids = _flattened(name, self._tokens.row(*location)["input_ids"])
        return _numbers(name, ids, "iu").astype(np.int64)

    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, torch.Tensor]:
        name, *_ = location = self._locate(sample)
        ids = self._ids(sample)
        length = len(ids) - 1 if len(ids) > 1 and ids[-1] == self._pad_id else len(ids)
        values = token_fields(name, torch.from_numpy(ids), None)
        if names:
            topk_ids, logprobs = self._decode(name, self._values.row(*location))
            if len(topk_ids) != len(logprobs) or len(logprobs) not in (len(ids) - 1, len(ids)):
                raise DamagedFileError(
                    name, f"has {len(logprobs)} top-k rows for {len(ids)} tokens"
                )
            if (logprobs[:, 1:] > logprobs[:, :-1]).any():
                # Lossy compression can put a row out of order.
                logprobs, order = logprobs.sort(dim=1, descending=True, stable=True)
                topk_ids = topk_ids.gather(1, order)
            last_row = (0, 0, 0, len(ids) - len(logprobs))
            values["topk_logprobs"] = torch.nn.functional.pad(logprobs, last_row, value=-torch.inf)
            values["topk_ids"] = torch.nn.functional.pad(
                topk_ids.where(logprobs != -torch.inf, 0), last_row
            )
        return {key: tensor[:length][tokens] for key, tensor in values.items()}

    def _decode(self, name: str, row: Any) -> tuple[torch.Tensor, torch.Tensor]:
        config, (ids, values) = self._config, (row[column] for column in self._columns)
        if config is None:
            return (
                torch.from_numpy(_matrix(name, ids, self._width, "iu").astype(np.int64)),
                torch.from_numpy(_matrix(name, values, self._width, "f").astype(np.float32)),
            )
        packed_ids = _matrix(name, ids, config.id_bytes).astype(np.uint8)
        packed_values = _matrix(name, values, sum(config.value_parts)).astype(np.uint8)
        return torch.from_numpy(unpack_bits(packed_ids, config.id_bits, config.k)), decode_values(
            config, packed_values
        )


def _flattened(name: str, lists: Any) -> Any:
    if not hasattr(lists.type, "value_type") or not hasattr(lists, "flatten") or lists.null_count:
        raise UnknownKindError(name, f"has nulls or {lists.type} where lists should be")
    return lists.flatten()


def _numbers(name: str, array: Any, kinds: str) -> NDArray[Any]:
    numbers: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    if array.null_count or numbers.dtype.kind not in kinds:
        raise UnknownKindError(name, f"has nulls, or values of the wrong type {array.type}")
    return numbers


def _matrix(name: str, cell: Any, width: int | None, kinds: str = "iu") -> NDArray[Any]:
    """Return one sample's list of equally long lists."""
    rows = _flattened(name, cell)
    numbers = _numbers(name, _flattened(name, rows), kinds)
    widths = set(rows.value_lengths().unique().to_pylist())
    width = max(widths, default=0) if width is None else width
    if widths - {width}:
        raise DamagedFileError(
            name, f"has a top-k row of {min(widths - {width})} items, and not {width}"
        )
    return numbers.reshape(len(rows), width)
