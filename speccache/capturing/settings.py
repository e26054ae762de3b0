"""The settings of a capture. Each is a flag of `speccache capture` and a key of its config."""

import datetime
import difflib
import os
import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from speccache.errors import UsageError
from speccache.format.codec import Codec
from speccache.format.fields import FIELD_ALIASES, FloatType
from speccache.format.limits import MAX_SAMPLE_TOKENS, MAX_WIDTH
from speccache.storage.locations import require_no_credentials

_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_BYTE_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("is empty")
    return text


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _comma_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip("[] ").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _layer(value: Any) -> int | str:
    if value == "final":
        return "final"
    if not re.fullmatch(r"-?[0-9]+", str(value)):
        raise ValueError(f"{value!r} is no layer: give numbers from -1 up, or 'final'")
    return int(value)


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"([0-9]{1,99}(?:\.[0-9]+)?) ?([kmgtp]?)(i?)b?", value.strip().lower())
    if not match:
        raise ValueError(f"{value!r} is no size: write it like 500GB or 2TiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _BYTE_POWERS[match[2]])


def _dtype_name(value: Any) -> Any:
    return _DTYPE_NAMES.get(value, value) if isinstance(value, str) else value


def _codec_name(text: str) -> str:
    return str(Codec.parse(text))


def _field_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(full for name in names for full in FIELD_ALIASES.get(name, [name])))


def _column_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted({name.strip().lower() for name in names}))


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, not {str(value).lower()}")
    return value


def unknown_key(key: str, known: list[str]) -> str:
    name = key.lower().replace("-", "_")
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
    if "_" not in key:
        nearest = nearest.replace("_", "-")
    advice = f"unknown key {key!r}. Did you mean {nearest!r}?"
    if "thinking" in name or "reasoning_effort" in name:
        advice += " A chat template's own options go under 'template_options'."
    return advice


PathText = Annotated[
    str, Field(min_length=1), BeforeValidator(_path_text), AfterValidator(require_no_credentials)
]
# A pydantic constraint on a string would refuse a path that is not UTF-8.
OutPath = Annotated[
    str,
    BeforeValidator(_path_text),
    AfterValidator(_not_empty),
    AfterValidator(require_no_credentials),
]
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Layer = Annotated[int | Literal["final"], BeforeValidator(_layer)]


class Settings(BaseModel):
    """A command's settings. Each field is a flag, and a key of its config file."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate `values`, and word any error in terms of the flags."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            lines: dict[str, str] = {}
            for item in error.errors():
                flag = "--" + str(item["loc"][0]).replace("_", "-")
                if item["type"] == "missing":
                    text = f"{flag} is required: give the flag, or its key in a --config file"
                elif item["type"] == "extra_forbidden":
                    text = unknown_key(str(item["loc"][0]), list(cls.model_fields))
                elif isinstance(item["input"], str) and not item["input"]:
                    text = f"{flag} is empty: give it a value"
                elif item["type"].startswith("date_"):
                    text = f"{flag}: {item['input']!r} is no date: write it like 2031-12-24"
                elif item["type"] == "string_unicode":
                    text = f"{flag}: {item['input']!r} is not UTF-8: rename it, or link to it"
                elif item["type"] == "value_error":
                    text = f"{flag}: {item['ctx']['error']}"
                else:
                    text = f"{flag}: {item['msg']} (got {item['input']!r})"
                lines.setdefault(flag, text)
            raise UsageError("\n".join(lines.values())) from None


class CaptureSettings(Settings):
    """What to capture, from which model and data, and where to."""

    model: PathText
    data: Annotated[tuple[PathText, ...], BeforeValidator(_one_or_many)] = Field(min_length=1)
    out: OutPath

    prompt_source: str = "conversations"
    split: str | None = None
    limit: Integer | None = Field(default=None, gt=0, lt=2**63)
    seed: Integer | None = Field(default=None, ge=0, lt=2**53)
    max_length: Integer | None = Field(default=None, gt=0, le=MAX_SAMPLE_TOKENS)
    ignore_columns: Annotated[
        tuple[str, ...], BeforeValidator(_comma_list), AfterValidator(_column_names)
    ] = ()
    chat_template: PathText | None = None
    template_options: dict[str, JsonValue] = Field(default_factory=dict)
    template_date: datetime.date | None = None
    mask_reasoning: bool = False
    last_turn_only: bool = False
    min_supervised_tokens: Integer = Field(default=1, gt=0)
    workers: Integer | None = Field(default=None, gt=0)

    fields: Annotated[
        tuple[str, ...], BeforeValidator(_comma_list), AfterValidator(_field_names)
    ] = Field(default=("aux_hidden", "last_hidden"), min_length=1)
    layers: Annotated[tuple[Layer, ...] | None, BeforeValidator(_comma_list)] = None
    dtype: Annotated[FloatType | None, BeforeValidator(_dtype_name)] = None
    codec: Annotated[str, AfterValidator(_codec_name)] = "raw"
    shard_tokens: Integer | None = Field(default=None, gt=0, lt=2**53)

    top_k: Integer | None = Field(default=None, gt=0, le=MAX_WIDTH)
    topk_kind: Literal["raw", "policy"] | None = None
    topk_rows: Literal["supervised", "all"] | None = None
    temperature: Number | None = Field(default=None, ge=0)
    top_p: Number | None = Field(default=None, gt=0, le=1)
    generate: bool = False
    generate_turns: Literal["last", "all"] | None = None
    max_new_tokens: Integer | None = Field(default=None, gt=0, lt=MAX_SAMPLE_TOKENS)
    sampling_seed: Integer | None = Field(default=None, ge=0, lt=2**53)

    engine: str = "transformers"
    url: Annotated[tuple[PathText, ...], BeforeValidator(_one_or_many)] = ()
    engine_options: dict[str, JsonValue] = Field(default_factory=dict)
    revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    fsdp: Integer = Field(default=1, gt=0)
    ep: Integer = Field(default=1, gt=0)
    stream_layers: bool = False

    max_reject_rate: Number = Field(default=0.05, ge=0, le=1)
    max_bytes: Annotated[Integer | None, BeforeValidator(_byte_count)] = Field(default=None, gt=0)
    window: Annotated[Integer | None, BeforeValidator(_byte_count)] = Field(
        default=None, gt=0, lt=2**53
    )
    epochs: Integer | None = Field(default=None, gt=0, lt=2**20)
    stall_timeout: Number = Field(default=1800, gt=0)
    dry_run: bool = False

    def with_sampling_defaults(self) -> Self:
        """Fill in the top-k and sampling settings that apply, and refuse those that do not."""
        stores_topk = "topk_logprobs" in self.fields
        shapes_policy = self.generate or (self.temperature, self.top_p) != (None, None)
        kind = self.topk_kind or ("policy" if shapes_policy else "raw")
        has_policy = self.generate or (stores_topk and kind == "policy")
        policy = "--generate, or --fields topk with --topk-kind policy"
        defaults: dict[str, tuple[Any, bool, str]] = {
            "top_k": (
                20 if stores_topk else None,
                stores_topk or self.generate,
                "--fields topk or --generate",
            ),
            "topk_kind": (kind, stores_topk, "--fields topk"),
            "topk_rows": ("supervised", stores_topk, "--fields topk"),
            "temperature": (1.0, has_policy, policy),
            "top_p": (1.0, has_policy, policy),
            "generate_turns": ("last", self.generate, "--generate"),
            "max_new_tokens": (1024, self.generate, "--generate"),
            "sampling_seed": (0, self.generate, "--generate"),
        }
        filled = {}
        for name, (default, applies, needs) in defaults.items():
            if getattr(self, name) is None:
                filled[name] = default if applies else None
            elif not applies:
                raise UsageError(f"--{name.replace('_', '-')} has no effect without {needs}.")
        if self.generate and (self.mask_reasoning or self.min_supervised_tokens > 1):
            raise UsageError(
                "--generate supervises every token that the target writes, however few. "
                "Leave out --mask-reasoning and --min-supervised-tokens."
            )
        if self.generate_turns == "all" and self.last_turn_only:
            raise UsageError(
                "--generate-turns all supervises every answer. Leave out --last-turn-only."
            )
        copy = self.model_copy(update={name: v for name, v in filled.items() if v is not None})
        # A default does not count as given.
        copy.model_fields_set.intersection_update(self.model_fields_set)
        return copy
