"""What a capture requires of an SGLang server, and the command that starts such a server."""

import json
import os
from pathlib import Path
from typing import Literal

from speccache import CaptureSettings, UsageError
from speccache_server import ServerApi, ServerOptions, ServerRequirements, shell_command
from speccache_sglang.kv_cache import default_kv_dtype, kv_flag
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


class SGLangOptions(ServerOptions):
    transport: Literal["auto", "files", "json"] = "auto"
    aux_method: Literal["DFLASH", "EAGLE3", "DSPARK"] | None = None


class Requirements(ServerRequirements[SGLangOptions]):
    api = API

    def __init__(self, settings: CaptureSettings) -> None:
        if "last_hidden_prenorm" in settings.fields:
            raise UsageError(
                "SGLang does not give the state before the final norm. Leave prenorm out of "
                "--fields, or use --engine transformers."
            )
        super().__init__(settings, SGLangOptions)
        info = self.target.info
        last = info.num_layers - 1
        if {-1, last} & set(self.layers):
            raise UsageError(
                f"SGLang gives neither the embedding's output (-1) nor the last layer's ({last}). "
                f"Choose --layers from 0 to {last - 1} and final, or use --engine transformers."
            )
        self.aux_methods = _aux_methods(info.model_type, self.options) if self.layers else ()
        #: The KV cache that the checkpoint is made for.
        self.default_kv_dtype = default_kv_dtype(self.target)

    def gives_last_layer(self) -> bool:
        return False

    @property
    def kv_dtype(self) -> str:
        stated = self.options.kv_cache_dtype
        return self.default_kv_dtype if stated in (None, "auto") else str(stated)

    def aux_flags(self) -> list[str]:
        return [
            *("--enable-return-aux-hidden-states", "--speculative-algorithm", self.aux_methods[0]),
            *("--return-aux-hidden-state-layer-ids", *map(str, sorted(self.layers))),
        ]

    def hook_flags(self) -> list[str]:
        config: dict[str, object] = {"protocol": speccache_hook.PROTOCOL}
        if self.options.transport != "json":
            config["spool"] = self.spool_path
        hook = {
            "name": HOOK_NAME,
            "target_modules": ["*logits_processor"],
            "hook_factory": "speccache_hook:make_hook",
            "config": config,
        }
        return ["--forward-hooks", json.dumps([hook], separators=(",", ":"))]

    def command(self) -> str:
        options, target = self.options, self.target
        start = ["python", "-m", "sglang.launch_server"]
        # Only the hook's own folder: its parent holds the packages of another environment.
        variables = {"PYTHONPATH": str(SERVER_FILES)}
        if options.cpu:
            start, variables = ["python", str(SERVER_FILES / "launch_cpu.py")], {}
        lines = [["--model-path", self.model_path, *self.common_flags()]]
        lines[0] += ["--kv-cache-dtype", kv_flag(self.kv_dtype)]
        if options.tp_size > 1:
            lines[0] += ["--tp-size", str(options.tp_size)]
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
        key = f' --api-key "${API.key_variable}"' if os.environ.get(API.key_variable) else ""
        return shell_command(variables, [start, *lines, self.hook_flags()]) + key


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
