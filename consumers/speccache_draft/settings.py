"""The settings of the commands. Each of `train` and `evaluate` is a flag, and a `--config` key."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from speccache import UsageError
from speccache.plugin import Settings

Algorithm = Literal["dspark", "dflash", "eagle3", "external"]
Engine = Literal["vllm", "sglang"]

#: Each algorithm's own settings, with their defaults. None is taken from the cache, or required.
_SIZES = dict.fromkeys(("num_heads", "num_kv_heads", "head_dim", "intermediate_size"))
_ON_STATES = {"layers": None, "draft_vocab_size": None, "learning_rate": 1e-3, **_SIZES}
_IN_BLOCKS = _ON_STATES | {"mask_token": None, "num_layers": 2, "num_anchors": 32}
_DEFAULTS: dict[Algorithm, dict[str, Any]] = {
    "dspark": _IN_BLOCKS | {"block_size": 7, "markov_rank": 256},
    "dflash": _IN_BLOCKS | {"block_size": 8},
    "eagle3": _ON_STATES | {"unroll": 4},
    "external": {
        "draft_model": None,
        "swap_vocabulary": None,
        "deployment": False,
        "learning_rate": 3e-5,
    },
}
_OF_DECODING = {"split", "sampling_seed", "model", "revision", "trust_remote_code", "chat_template"}
_MAX_DRAFTED = 4096
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | int) else value


def _local_folder(path: str) -> str:
    if "://" in path:
        raise ValueError("a draft is kept in a local folder, not at a URL")
    return os.path.expanduser(path)  # noqa: PTH111


def _comma_list(value: Any) -> Any:
    return re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value


def _dtype_name(value: Any) -> Any:
    return _DTYPES.get(value, value) if isinstance(value, str) else value


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _one_alone(values: tuple[str, ...]) -> str | tuple[str, ...]:
    return values[0] if len(values) == 1 else values


def _count(default: int | None, text: str, least: int = 1, most: int = 2**31 - 1) -> Any:
    return Field(default, ge=least, le=most, description=text)


Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Folder = Annotated[Text, AfterValidator(_local_folder)]
Device = Annotated[str, Field(pattern=r"^(cpu|cuda(:[0-9]+)?)$")]
Layers = Annotated[tuple[int | Literal["final"], ...], BeforeValidator(_comma_list)]
Paths = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
Weights = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_comma_list)]


class TrainSettings(Settings):
    """What to train, on which caches, and for how long."""

    # A single cache is saved as text, which is what readers of training.json expect.
    cache: Annotated[Paths, PlainSerializer(_one_alone)] = Field(
        min_length=1, description="The cache's folder or URL. Repeat it to mix caches."
    )
    cache_weights: Weights | None = Field(
        None, description="How often an epoch holds each cache's samples, like 1,2.5."
    )
    follow: bool = Field(False, description="Train while the cache is being captured.")
    follow_timeout: float | None = Field(
        None, gt=0, description="Seconds to wait while no capture runs. Default: 1800."
    )
    shuffle_shards: int | None = _count(
        None, "Shuffle only so many shards together. Default: all, or as a followed capture says."
    )
    out: Folder = Field(description="The draft's folder: new, or a run to resume.")
    algorithm: Algorithm = Field("dspark", description="dspark, dflash, eagle3 or external.")

    max_steps: int | None = _count(None, "Stop at this step. With no limit: one epoch.", least=0)
    epochs: int | None = _count(None, "Stop after so many epochs.")
    max_minutes: float | None = Field(None, gt=0, description="Stop this run after so long.")
    save_every: int = _count(500, "Steps between checkpoints.")
    validation_share: float | None = Field(
        None, gt=0, lt=1, description="Hold out this share for validation, like 0.02."
    )
    validate_every: int | None = _count(None, "Steps between validations. Default: --save-every.")
    tensorboard: bool = Field(False, description="Write the metrics for TensorBoard too.")
    seed: int = _count(0, "Decides the first weights, the order and the anchors.", least=0)
    batch_size: int = _count(4, "Samples in a rank's batch.")
    accumulate: int = _count(1, "A rank's batches in a step.")
    max_length: int = _count(4096, "Train on each sample's first tokens.")
    learning_rate: float | None = Field(None, gt=0, description="The peak, for AdamW.")
    warmup_steps: int = _count(20, "Steps in which the rate rises.", least=0)
    decay_steps: int | None = _count(None, "The rate falls to a tenth by this step.")
    chunk_tokens: int = _count(1024, "Rows of logits at a time.")
    device: Device | None = Field(None, description="Default: the rank's GPU, if any.")
    dtype: Annotated[Literal["bfloat16", "float32"], BeforeValidator(_dtype_name)] | None = Field(
        None, description="Of the forward. Default: bf16 on a GPU, fp32 on a CPU."
    )
    offload: bool = Field(False, description="Keep master weights and AdamW's state on the CPU.")

    layers: Layers | None = Field(None, description="The cache's layers to use, like 1,14,27.")
    draft_vocab_size: int | None = _count(None, "Emit only so many frequent tokens.")
    num_heads: int | None = _count(None, "Attention heads. Default: the target's.")
    num_kv_heads: int | None = _count(None, "Key-value heads. Default: the target's.")
    head_dim: int | None = _count(None, "A head's width. Default: the target's.")
    intermediate_size: int | None = _count(None, "The MLP's width. Default: the target's.")

    mask_token: Text | None = Field(None, description="dspark, dflash: an unused token or its id.")
    num_layers: int | None = _count(None, "dspark, dflash: the draft's layers.")
    block_size: int | None = _count(None, "dspark, dflash: a block's tokens.", most=_MAX_DRAFTED)
    num_anchors: int | None = _count(None, "dspark, dflash: blocks drawn from each sample.")
    markov_rank: int | None = _count(None, "dspark: the rank of the Markov head.")
    unroll: int | None = _count(None, "eagle3: drafting steps that are trained.", most=_MAX_DRAFTED)
    draft_model: Folder | None = Field(None, description="external: the model to start from.")
    swap_vocabulary: bool | None = Field(None, description="external: take the target's tokens.")
    deployment: bool | None = Field(None, description="external: the deployment form of TVD.")

    def with_defaults(self) -> Self:
        """Fill in the algorithm's own settings, and refuse those of the others."""
        if self.cache_weights is not None and len(self.cache_weights) != len(self.cache):
            raise UsageError(
                f"--cache-weights has {len(self.cache_weights)} and --cache has {len(self.cache)}. "
                "Give one weight for each cache, joined with commas, like 1,2.5."
            )
        if self.validate_every and not self.validation_share:
            raise UsageError("--validate-every has no effect without --validation-share.")
        if self.follow_timeout and not self.follow:
            raise UsageError("--follow-timeout has no effect without --follow.")
        if self.follow and (self.cache[1:] or self.cache_weights or self.validation_share):
            raise UsageError(
                "--follow reads every sample of one capture once an epoch. Give one --cache, and "
                "leave out --cache-weights and --validation-share. To measure the draft, capture "
                "held-out rows into a small cache, and give that to `speccache evaluate --cache`."
            )
        own = _DEFAULTS[self.algorithm]
        for name in sorted(set[str]().union(*_DEFAULTS.values()) - own.keys()):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"{flag(name)} has no effect with --algorithm {self.algorithm}. Leave it out."
                )
        return self.model_copy(update={k: v for k, v in own.items() if getattr(self, k) is None})


class EvaluateSettings(Settings):
    """Which draft to run against its target, on which prompts, and how to sample."""

    draft: Folder = Field(description="A folder from `train`, or with --model any language model.")
    data: Paths | None = Field(
        None, description="A file, folder, glob, hub data set or cache. Repeatable."
    )
    cache: Text | None = Field(None, description="Instead, replay this cache without the target.")
    split: str | None = Field(None, description="Like train[1728:].")
    limit: int = _count(100, "The most prompts to answer.")
    max_new_tokens: int = _count(128, "Of an answer.", least=2)
    draft_tokens: int | None = _count(
        None, "Drafted for each step. Default: as trained, or 4.", most=_MAX_DRAFTED
    )
    confidence: float = Field(0, ge=0, le=1, description="dspark: draft only while this sure.")
    temperature: float = Field(
        0, ge=0, description="0 is greedy. With --cache, the default is its own."
    )
    top_k: int | None = _count(None, "Sample from the best K tokens.")
    top_p: float = Field(1, gt=0, le=1, description="Then from those that hold this mass.")
    sampling_seed: int = _count(0, "Decides the draws.", least=0)
    model: Text | None = Field(None, description="The target. Default: the cache's.")
    revision: str | None = Field(None, description="The target's, on the hub.")
    trust_remote_code: bool = Field(False, description="Run the target's own code.")
    chat_template: Text | None = Field(None, description="In place of the tokenizer's.")
    device: Device | None = Field(None, description="Default: the first GPU, if any.")
    dtype: Annotated[str, BeforeValidator(_dtype_name)] | None = Field(
        None, description="Default: the target's on a GPU, fp32 on a CPU."
    )

    def check(self) -> None:
        """Refuse the settings that contradict each other, or would have no effect."""
        if bool(self.data) == bool(self.cache):
            raise UsageError(
                "Give either --data, to decode its prompts with the target, or --cache, to replay "
                "its responses without the target."
            )
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise UsageError(
                "--top-k and --top-p have no effect when greedy. Give a --temperature."
            )
        if self.cache and (unused := sorted(self.model_fields_set & _OF_DECODING)):
            raise UsageError(f"{flag(unused[0])} has no effect with --cache. Leave it out.")


class ExportSettings(Settings):
    """Which draft to write for which engine."""

    draft: Folder
    out: Folder
    to: Engine
    model: Text | None = None


def describe_default(name: str) -> str:
    """Word the default of a setting that the algorithm fills in, if it has one."""
    values = {kind: own[name] for kind, own in _DEFAULTS.items() if own.get(name)}
    if len(set(values.values())) > 1:
        return ", ".join(f"{value:g} for {kind}" for kind, value in values.items())
    return next(map(str, values.values()), "")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
