"""What a capture requires of a vLLM server, and the command that starts such a server."""

import json
from pathlib import Path

from speccache import CaptureSettings, UsageError
from speccache_server import ServerOptions, ServerRequirements, shell_command
from speccache_vllm.families import FAMILIES, Family
from speccache_vllm.protocol import API

SERVER_FILES = Path(__file__).parent / "server"
#: Candidates beyond the K best, for ties and for the ids that pad the vocabulary.
SPARE_CANDIDATES = 16
#: How many of the last token's logits are recomputed from its state.
CHECKED_LOGITS = 8
# Otherwise a GPU's norm kernel overwrites the embedding's output in place.
EMBEDDING_FLAGS = ["--enforce-eager", "--ir-op-priority", '{"fused_add_rms_norm":["native"]}']
PARTIAL_SUMS = (
    "Under tensor parallelism, vLLM records this model's states before they are summed over the "
    "ranks. Start the server with --tensor-parallel-size 1 --data-parallel-size GPUS "
    "--enable-expert-parallel."
)
_OTHER_ENGINE = "use --engine transformers"
_DEFAULT_MAX_LOGPROBS = 20


class VllmOptions(ServerOptions):
    allow_untested_model: bool = False


class Requirements(ServerRequirements[VllmOptions]):
    api = API

    def __init__(self, settings: CaptureSettings) -> None:
        super().__init__(settings, VllmOptions)
        target, top_k = self.target, self.settings.top_k
        #: Whether `last_hidden` must be computed here, from the state before the final norm.
        self.normalizes = bool(self.scorer) or "last_hidden" in self.fields
        self._refuse_wrong_states()
        self._refuse_other_rope()
        ids = {layer + 1 for layer in self.layers}
        if self.gives_last_layer():
            # It is always asked for, since it lets every reply be checked against its logits.
            ids.add(target.info.num_layers)
        #: vLLM's ids. It needs at least one.
        self.layer_ids = sorted(ids) or [1]
        stated = self.options.kv_cache_dtype
        self.kv_dtype = target.dtype_name if stated in (None, "auto") else str(stated)
        wanted = (top_k or 1) + SPARE_CANDIDATES if settings.generate else CHECKED_LOGITS
        self.num_logprobs = min(wanted, target.info.vocab_size)

    @property
    def family(self) -> Family:
        model_type = self.target.info.model_type
        if model_type not in FAMILIES and not self.options.allow_untested_model:
            raise UsageError(
                f"Each of vLLM's models records its states in its own way, and that of "
                f"{model_type} has not been checked. Give --engine-option "
                "allow_untested_model=true, and check a small capture with `speccache validate "
                f"--teacher`; or {_OTHER_ENGINE}."
            )
        return FAMILIES.get(model_type, Family())

    def gives_last_layer(self) -> bool:
        return self.family.gives_last_layer

    def extraction_flags(self) -> list[str]:
        config = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {
                "hf_config": {"eagle_aux_hidden_state_layer_ids": self.layer_ids}
            },
        }
        return ["--speculative-config", json.dumps(config, separators=(",", ":"))]

    def kv_cache_flags(self) -> list[str]:
        """vLLM has no name for float32, and takes it from --dtype."""
        return ["--kv-cache-dtype", "auto" if self.kv_dtype == "float32" else self.kv_dtype]

    def command(self) -> str:
        options, context = self.options, self.target.info.context_length
        # Only the connector's own folder: its parent holds the packages of another environment.
        start, variables = ["vllm", "serve"], {"PYTHONPATH": str(SERVER_FILES)}
        if options.cpu:
            start, variables = ["python", str(SERVER_FILES / "launch_cpu.py")], {}
        # Otherwise vLLM prefers the files of Mistral's own format, which the cache does not name.
        model = ["--config-format", "hf", "--load-format", "safetensors", *self.kv_cache_flags()]
        if self.max_length:
            # A request must leave room for one new token.
            model += ["--max-model-len", str(self.max_length + 1)]
            if context and self.max_length >= context:
                variables["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        more = ["--tensor-parallel-size", str(options.tp_size)] if options.tp_size > 1 else []
        if self.routes:
            more += ["--enable-return-routed-experts"]
        if self.num_logprobs > _DEFAULT_MAX_LOGPROBS:
            more += ["--max-logprobs", str(self.num_logprobs)]
        if -1 in self.layers:
            more += EMBEDDING_FLAGS
        connector = {
            "kv_connector": "SpeccacheConnector",
            "kv_connector_module_path": "speccache_connector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": self.spool_path},
        }
        lines = [
            [*start, self.model_path],
            self.common_flags(),
            model,
            more,
            self.extraction_flags(),
            ["--kv-transfer-config", json.dumps(connector, separators=(",", ":"))],
        ]
        return shell_command(variables, lines)

    def _refuse_wrong_states(self) -> None:
        family, target = self.family, self.target
        name, last = target.info.model_type, target.info.num_layers - 1
        if -1 in self.layers and not family.gives_embedding:
            raise UsageError(
                f"For {name}, vLLM does not give the embedding's output. Leave -1 out of "
                "--layers, or use --engine transformers."
            )
        uses_last = self.normalizes or last in self.layers or "last_hidden_prenorm" in self.fields
        if uses_last and not family.gives_last_layer:
            raise UsageError(
                f"For {name}, vLLM does not give the state before the final norm. So it gives "
                f"neither layer {last} nor the fields last, prenorm and topk. Capture the field "
                f"aux from lower layers, or {_OTHER_ENGINE}."
            )
        if self.normalizes and target.unrunnable:
            raise UsageError(
                "vLLM gives the state before the final norm, and only the model's code can tell "
                f"what that norm does. {target.unrunnable} Or give --fields aux,prenorm."
            )
        if family.records_partial_sums and self.options.tp_size > 1:
            raise UsageError(f"{PARTIAL_SUMS} Leave out --engine-option tp_size.")
        if family.scales_float16 and target.dtype_name == "float16":
            raise UsageError(f"In float16, vLLM scales the states of {name}. Give --dtype bf16.")

    def _refuse_other_rope(self) -> None:
        """transformers chooses these rotations by a sample's length, and vLLM by its longest."""
        rope = getattr(self.target.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "dynamic":
            raise UsageError(
                f"vLLM scales dynamic RoPE even for a short sample, so {_OTHER_ENGINE}."
            )
        switch = self.target.rope_switch()
        if switch and (self.max_length or switch) >= switch:
            raise UsageError(
                f"If vLLM may take over {switch:,} tokens, it rotates even a short sample as a "
                f"long one (LongRoPE). Give --max-length {switch - 1}, or {_OTHER_ENGINE}."
            )
