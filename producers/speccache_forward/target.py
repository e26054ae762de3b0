"""The target as its checkpoint's config and file headers show it. No weight is read."""

import copy
import hashlib
import json
import math
import re
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any, Literal, TypeVar, cast

import torch
import transformers
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from speccache import CaptureSettings, PreflightError, UsageError
from speccache.plugin import Rank, TargetInfo
from speccache_forward.checkpoint import open_checkpoint
from speccache_forward.introspection import find_experts, find_layers
from speccache_forward.kernels import must_widen

FloatName = Literal["bfloat16", "float16", "float32"]
Options = TypeVar("Options", bound=BaseModel)

_FLOAT_NAMES: dict[str, FloatName] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_PROBE_TOKENS = 8
# Their causal class does not find its weights in a published checkpoint.
_ONLY_MULTIMODAL = {"emu3"}
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}


class EngineOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    attn_implementation: str | None = None
    store_head: bool = True
    pack: bool = True
    #: The version of the rules that group samples into forwards. A resume takes its cache's.
    packing: Annotated[int, Field(ge=1, le=2)] = 2
    allow_unused_weights: bool = False
    #: Run a checkpoint's own code even where transformers has a class for it.
    prefer_remote_code: bool = False
    #: Samples of more tokens are listed as rejected. Unlike --max-length, a resume may set it.
    reject_longer_than: PositiveInt | None = None
    #: Rows times width of a batch's KV cache, under --generate.
    decode_tokens: PositiveInt = 65_536
    #: Tokens that pass through a layer while it is loaded, under --stream-layers.
    block_tokens: PositiveInt = 65_536


class StoredTarget:
    """What holds whichever engine runs the model."""

    def __init__(
        self, settings: CaptureSettings, *, prefer_remote_code: bool = False, **build_options: str
    ) -> None:
        self._build_options = build_options
        self.trust_remote_code = settings.trust_remote_code
        self.checkpoint = open_checkpoint(settings.model, settings.revision)
        #: Why transformers cannot run this model, if it cannot. A dry run still works.
        self.unrunnable: str | None = None
        raw = self.checkpoint.config
        has_code = self.trust_remote_code and "auto_map" in raw
        own_class = None if has_code and prefer_remote_code else _own_config_class(raw)
        #: A checkpoint's code is written for one version of transformers, so it is the last resort.
        self.runs_remote_code = has_code and own_class is None
        #: Whether transformers has the architecture under another model type than config.json's.
        self.config_is_rebuilt = (
            own_class is not None and raw.get("model_type") not in transformers.CONFIG_MAPPING
        )
        self.config = self._load_config(own_class)
        configs = (self.config, self.config.get_text_config())
        stated = (getattr(config, "quantization_config", None) for config in configs)
        self.quantisation: dict[str, Any] = next(filter(None, stated), {})
        self.info = self._describe()
        if self.unrunnable is None:
            self.model_class = self._choose_class()
        self.dtype_name = settings.dtype or self._stored_dtype()
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)

    @cached_property
    def skeleton(self) -> Any:
        """The model, built without weights."""
        return self.build_skeleton()

    def build_skeleton(self) -> Any:
        if self.unrunnable:
            raise UsageError(self.unrunnable)
        try:
            with torch.device("meta"):
                return self.model_class.from_config(
                    copy.deepcopy(self.config),
                    trust_remote_code=self.runs_remote_code,
                    **self._build_options,
                )
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"transformers cannot build --model {self.checkpoint.name}: {error}"
            ) from None

    def content(self) -> dict[str, Any]:
        """Identify the config and the weights, wherever they lie."""
        config = json.dumps(self.checkpoint.plain_config(), sort_keys=True).encode()
        return {
            "config": hashlib.sha256(config).hexdigest(),
            "weights": self.checkpoint.weight_hashes(),
        }

    def rope_switch(self) -> int | None:
        """Return the length past which LongRoPE rotates a whole forward differently."""
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        # Some families, such as Gemma 3, state one RoPE for each kind of layer.
        switches = (
            int(kind.get("original_max_position_embeddings") or text.max_position_embeddings)
            for kind in (rope, *rope.values())
            if isinstance(kind, dict) and kind.get("rope_type") == "longrope"
        )
        return min(switches, default=None)

    def probe_ids(self) -> torch.Tensor:
        """A few ordinary tokens to try the model on."""
        count = min(_PROBE_TOKENS, self.info.context_length or _PROBE_TOKENS)
        return torch.arange(1, count + 1) * self.info.vocab_size // (2 * count)

    def count_experts(self) -> int:
        experts = find_experts(self.skeleton).values()
        return max((cast(int, module.num_experts) for module in experts), default=0)

    def _load_config(self, own_class: Any) -> Any:
        checkpoint, raw = self.checkpoint, self.checkpoint.config
        has_code = "AutoConfig" in (raw.get("auto_map") or ())
        is_known = own_class is not None or raw.get("model_type") in transformers.CONFIG_MAPPING
        if not is_known and not (has_code and self.trust_remote_code):
            remedy = (
                "It comes with code of its own: read that, then give --trust-remote-code."
                if has_code
                else "Upgrade transformers."
            )
            self.unrunnable = (
                f"transformers {transformers.__version__} does not know the model type "
                f"{raw.get('model_type')!r} of --model {checkpoint.name}, and cannot run it. "
                f"{remedy}"
            )
            return _RawConfig(**raw)
        try:
            if self.config_is_rebuilt:
                return own_class.from_dict(raw | {"model_type": own_class.model_type})
            return transformers.AutoConfig.from_pretrained(
                checkpoint.location,
                revision=checkpoint.revision,
                trust_remote_code=self.runs_remote_code,
            )
        except Exception as error:  # A config's validators raise types of their own.
            raise UsageError(
                f"transformers {transformers.__version__} cannot read --model {checkpoint.name} "
                f"({' '.join(str(error).split())[:200]}). Check its config.json, or upgrade "
                "transformers."
            ) from None

    def _describe(self) -> TargetInfo:
        text = self.config.get_text_config()
        try:
            return TargetInfo(
                model_type=self.checkpoint.config.get("model_type", self.config.model_type)
                if self.config_is_rebuilt
                else self.config.model_type,
                num_layers=text.num_hidden_layers,
                hidden_size=text.hidden_size,
                vocab_size=text.vocab_size,
                context_length=_context_length(text),
            )
        except (AttributeError, ValidationError):
            raise UsageError(
                f"The config of --model {self.checkpoint.name} does not give a type, a depth, a "
                "width and a vocabulary. Give a causal language model."
            ) from None

    def _choose_class(self) -> Any:
        kind, code = type(self.config), self.checkpoint.config.get("auto_map") or ()
        if not self.config.is_encoder_decoder:
            is_remote = self.runs_remote_code and "AutoModelForCausalLM" in code
            is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if is_remote or (is_causal and self.config.model_type not in _ONLY_MULTIMODAL):
                return transformers.AutoModelForCausalLM
            if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return transformers.AutoModelForImageTextToText
        raise UsageError(
            f"--model {self.checkpoint.name} is a {self.config.model_type} model. Give a causal "
            "language model."
        )

    def _stored_dtype(self) -> FloatName:
        for config in (self.config, self.config.get_text_config()):
            stated = str(getattr(config, "dtype", None) or vars(config).get("torch_dtype"))
            for name in _FLOAT_NAMES.values():
                if name == stated.removeprefix("torch."):
                    return name
        tensors = sorted(
            self.checkpoint.outer_tensors().values(), key=lambda t: -math.prod(t.shape)
        )
        return next((_FLOAT_NAMES[t.dtype] for t in tensors if t.dtype in _FLOAT_NAMES), "bfloat16")


class Target(StoredTarget):
    """A target that transformers is to run here."""

    def __init__(self, settings: CaptureSettings, *, prefer_remote_code: bool = False) -> None:
        if settings.url:
            raise UsageError(
                "--url names a server, and this engine runs the model itself. Add --engine "
                "sglang or --engine vllm, or leave --url out."
            )
        self.options = options = parse_options(EngineOptions, settings)
        self.device = choose_device(settings)
        super().__init__(
            settings,
            prefer_remote_code=prefer_remote_code or options.prefer_remote_code,
            **options.model_dump(include={"attn_implementation"}, exclude_none=True),
        )
        #: Whether quantised weights are widened to the forward's dtype, and not given to kernels.
        self.widens = must_widen(self.quantisation.get("quant_method"), settings, self.device)
        if self.info.model_type == "rwkv" and (settings.fsdp > 1 or settings.stream_layers):
            raise UsageError(
                "RWKV rescales its weights at its first forward, which needs them all in place. "
                "Leave out --fsdp and --stream-layers."
            )
        if self.unrunnable is None:
            self._check_quantisation(settings)
            layers = find_layers(self.skeleton)
            if settings.stream_layers:
                self._require_separate_weights(layers)

    def probe_ids(self) -> torch.Tensor:
        return super().probe_ids().to(self.device)

    def _require_separate_weights(self, layers: list[torch.nn.Module]) -> None:
        in_layers = {module for layer in layers for module in layer.modules()}
        for name, source in self.skeleton.all_tied_weights_keys.items():
            if self.skeleton.get_submodule(name.rpartition(".")[0]) in in_layers:
                raise UsageError(
                    f"--stream-layers loads each layer by itself, but this model's layers share "
                    f"weights: {name} is {source}. Leave out --stream-layers, or use --fsdp."
                )

    def _check_quantisation(self, settings: CaptureSettings) -> None:
        """transformers would cast weights of an unknown quantisation, and drop their scales."""
        method = self.quantisation.get("quant_method")
        if any(name.startswith(f"{method}") for name in AUTO_QUANTIZER_MAPPING):
            # A quantiser finishes its weights once, after the load, when no layer is there yet.
            if settings.stream_layers and not self.widens:
                raise UsageError(
                    f"--stream-layers cannot load {method} weights. Give the model's bf16, FP8 "
                    "or MXFP4 checkpoint."
                )
            return
        for name, tensor in self.checkpoint.some_layer_tensors().items():
            if name.endswith("weight") and tensor.dtype not in (*_FLOAT_NAMES, "F64"):
                raise PreflightError(
                    f"--model {self.checkpoint.name} is quantised ({name} is {tensor.dtype}) in a "
                    f"way that transformers does not load (quant_method: {method}). Give the "
                    "model's bf16 checkpoint."
                )


class _RawConfig(SimpleNamespace):
    """config.json as it stands, for a model type that transformers does not register."""

    def get_text_config(self) -> "_RawConfig":
        inner = getattr(self, "text_config", None)
        return _RawConfig(**inner) if isinstance(inner, dict) else self


def _own_config_class(raw: dict[str, Any]) -> Any:
    """Return the config class with which transformers runs this checkpoint itself, if any."""
    stated = str(raw.get("model_type"))
    model_type = _SAME_ARCHITECTURE.get(stated, stated)
    types = [model_type]
    if remote := (raw.get("auto_map") or {}).get("AutoModelForCausalLM"):
        # Code that defines a class of a new name is no copy of transformers' own.
        name = remote.rpartition(".")[2].replace("_", "")
        known = (
            *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
            *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
        )
        named = [(kind, own) for kind, own in known if own.replace("_", "") == name]
        if not named:
            return None
        # Several families may run on one class, each with other defaults. The class names its own.
        kind, own = named[-1]
        first = getattr(transformers, own).config_class.model_type
        types.append(first if (first, own) in named else kind)
    return next(
        (transformers.CONFIG_MAPPING[t] for t in types if t in transformers.CONFIG_MAPPING), None
    )


def parse_options(kind: type[Options], settings: CaptureSettings) -> Options:
    try:
        return kind.model_validate(settings.engine_options)
    except ValidationError as error:
        first = error.errors()[0]
        cause = " is unknown" if first["type"] == "extra_forbidden" else f": {first['msg']}"
        raise UsageError(
            f"--engine-option {first['loc'][0]}{cause}. "
            f"This engine takes: {', '.join(kind.model_fields)}."
        ) from None


def _context_length(text_config: Any) -> int | None:
    context = getattr(text_config, "max_position_embeddings", None)
    if not isinstance(context, int) or context < 1:
        return None
    # Model cards have users add YaRN to a config, and leave its stated length as it was.
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return context
    original = rope.get("original_max_position_embeddings") or context
    return max(context, int(original * (rope.get("factor") or 1)))


def choose_device(settings: CaptureSettings) -> torch.device:
    name = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)
    if match is None:
        raise UsageError(f"--device {name}: give cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if count == 0:
        raise UsageError(
            f"--device {name}: torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or give --device cpu."
        )
    # A launcher may show each rank its own GPU alone, as srun's --gpus-per-task does.
    index = int(match[1] or (Rank.find().local_rank if count > 1 else 0))
    if index >= count:
        raise UsageError(
            f"This rank would use cuda:{index}, and torch sees {count} GPUs. "
            "Start no more ranks on a node than it has GPUs, or name one with --device."
        )
    return torch.device("cuda", index)
