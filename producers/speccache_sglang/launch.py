"""What a capture requires of an SGLang server, and the command that starts such a server."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from speccache import CaptureSettings, Field, UsageError
from speccache_forward import StoredTarget
from speccache_server import ServerApi, is_loopback
from speccache_sglang.kv_cache import default_kv_dtype, kv_flag
from speccache_sglang.options import SGLangOptions
from speccache_sglang.server import speccache_hook

API = ServerApi(
    name="SGLang",
    version="1.0",
    key_variable="SGLANG_API_KEY",
    example_url="http://127.0.0.1:30000",
    url_suffixes=("/v1", "/generate"),
)
SERVER_FILES = Path(speccache_hook.__file__).parent
HOOK_NAME = "speccache"
#: SGLang takes prompts up to this much shorter than its context.
CONTEXT_MARGIN = 7

# Each of SGLang's model files numbers layers in its own way. Under these methods, id i is the
# output of layer i. The printed command uses the first. The DeepSeek family's EAGLE3 is not among
# them: it gives the input of layer i, unless the first id is 1.
_AUX_METHODS = {
    **dict.fromkeys(
        ("llama", "mistral", "phi3", "qwen3", "qwen3_moe", "qwen3_next", "gpt_oss"),
        ("DFLASH", "EAGLE3"),
    ),
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa", "glm4_moe_lite"),
        ("DFLASH",),
    ),
    **dict.fromkeys(("qwen2", "qwen2_moe", "glm4_moe", "minimax_m2"), ("EAGLE3",)),
    # Its only method gives the input of layer i.
    "deepseek_v4": (),
}


@dataclass(frozen=True)
class Requirements:
    target: StoredTarget
    options: SGLangOptions
    #: In the cache's order, without the slot `final`.
    layers: tuple[int, ...]
    aux_methods: tuple[str, ...]
    routes: Field | None
    max_length: int | None
    #: Whether the user chose that length. Otherwise it is the model's context.
    length_is_given: bool
    revisions: tuple[str | None, ...]
    #: The KV cache that the checkpoint is made for.
    default_kv_dtype: str

    @classmethod
    def find(
        cls,
        settings: CaptureSettings,
        target: StoredTarget,
        options: SGLangOptions,
        fields: Sequence[Field],
    ) -> Self:
        by_name = {field.name: field for field in fields}
        aux = by_name.get("aux_hidden")
        layers = tuple(n for n in aux.layers or () if n != "final") if aux else ()
        last = target.info.num_layers - 1
        if {-1, last} & set(layers):
            raise UsageError(
                f"SGLang gives neither the embedding's output (-1) nor the last layer's ({last}). "
                f"Choose --layers from 0 to {last - 1} and final, or use --engine transformers."
            )
        return cls(
            target=target,
            options=options,
            layers=layers,
            aux_methods=_aux_methods(target.info.model_type, options) if layers else (),
            routes=by_name.get("routed_experts"),
            max_length=settings.max_length or target.info.context_length,
            length_is_given=settings.max_length is not None,
            revisions=(settings.revision or "main", target.checkpoint.revision),
            default_kv_dtype=default_kv_dtype(target),
        )

    @property
    def kv_dtype(self) -> str:
        stated = self.options.kv_cache_dtype
        return self.default_kv_dtype if stated in (None, "auto") else str(stated)

    @property
    def model_path(self) -> str:
        checkpoint = self.target.checkpoint
        is_folder = checkpoint.revision is None
        own = str(Path(checkpoint.location).absolute()) if is_folder else checkpoint.location
        return self.options.server_model or own

    def aux_flags(self) -> list[str]:
        return [
            *("--enable-return-aux-hidden-states", "--speculative-algorithm", self.aux_methods[0]),
            *("--return-aux-hidden-state-layer-ids", *map(str, sorted(self.layers))),
        ]

    def hook_flags(self) -> list[str]:
        config: dict[str, object] = {"protocol": speccache_hook.PROTOCOL}
        if self.options.transport != "json":
            config["spool"] = str(Path(self.options.spool).expanduser().absolute())
        hook = {
            "name": HOOK_NAME,
            "target_modules": ["*logits_processor"],
            "hook_factory": "speccache_hook:make_hook",
            "config": config,
        }
        return ["--forward-hooks", json.dumps([hook], separators=(",", ":"))]

    def command(self, urls: Sequence[str]) -> str:
        """Return a shell command for the Python of SGLang's own environment."""
        options, target = self.options, self.target
        start = ["python", "-m", "sglang.launch_server"]
        # Only the hook's own folder: its parent holds the packages of another environment.
        variables = {"PYTHONPATH": str(SERVER_FILES)}
        if options.cpu:
            start, variables = ["python", str(SERVER_FILES / "launch_cpu.py")], {}
        lines = [["--model-path", self.model_path, "--dtype", target.dtype_name]]
        if target.checkpoint.revision and not options.server_model:
            lines[0] += ["--revision", target.checkpoint.revision]
        if target.trust_remote_code:
            lines[0] += ["--trust-remote-code"]
        lines[0] += ["--kv-cache-dtype", kv_flag(self.kv_dtype)]
        if options.tp_size > 1:
            lines[0] += ["--tp-size", str(options.tp_size)]
        if urls and not is_loopback(urls[0]):
            lines[0] += ["--host", urlsplit(urls[0]).hostname or ""]
        if urls and (port := urlsplit(urls[0]).port):
            lines[0] += ["--port", str(port)]
        lines.append(self.aux_flags() if self.layers else ["--enable-return-hidden-states"])
        if self.routes is not None:
            lines.append(["--enable-return-routed-experts"])
        lines.append(["--cuda-graph-backend-prefill", "disabled"])
        if options.transport != "files":
            lines[-1] += ["--chunked-prefill-size", "-1"]
        context = target.info.context_length
        if self.max_length and context and self.max_length + CONTEXT_MARGIN > context:
            variables["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
            lines[-1] += ["--context-length", str(self.max_length + CONTEXT_MARGIN)]
        first = [*(f"{name}={shlex.quote(v)}" for name, v in variables.items()), shlex.join(start)]
        key = [f'--api-key "${API.key_variable}"'] if os.environ.get(API.key_variable) else []
        flags = map(shlex.join, [*lines, self.hook_flags()])
        return " \\\n  ".join([" ".join(first), *flags, *key])


def _aux_methods(model_type: str, options: SGLangOptions) -> tuple[str, ...]:
    known = _AUX_METHODS.get(model_type)
    others = "leave aux out of --fields, or use --engine transformers"
    if known is None and options.aux_method is None:
        raise UsageError(
            f"SGLang's models number their layers in different ways, and that of {model_type} is "
            "not known here. Give --engine-option aux_method=DFLASH (or EAGLE3, or DSPARK), and "
            f"check a small capture with `speccache validate --teacher`; or {others}."
        )
    if options.aux_method is None and known:
        return known
    if options.aux_method and (known is None or options.aux_method in known):
        return (options.aux_method,)
    raise UsageError(
        f"For {model_type}, SGLang's {options.aux_method or 'aux capture'} does not give layer i "
        f"as the output of layer i. {'Leave out aux_method' if known else others.capitalize()}."
    )
