"""Which model families give true residual states in vLLM, going by its source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    #: Whether id 0 is the embedding's output.
    gives_embedding: bool = True
    #: Whether the highest id is the state before the final norm.
    gives_last_layer: bool = True
    #: Whether a state is recorded before the MLP's output is summed over tensor-parallel ranks.
    records_partial_sums: bool = False
    #: Whether the states are scaled down in float16, to prevent an overflow.
    scales_float16: bool = False


FAMILIES = {
    **dict.fromkeys(
        (
            *("llama", "llama4", "llama4_text", "mistral", "ministral3", "phi3"),
            *("qwen2", "qwen3", "qwen3_moe", "qwen3_next"),
            *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
            *("gpt_oss", "granite", "granitemoe", "minimax_m2"),
        ),
        Family(),
    ),
    # Id 0 adds a residual that is None, which kills the server.
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_k25"),
        Family(gives_embedding=False, scales_float16=True),
    ),
    # These are the classes that a GPU runs. A CPU runs DeepSeek V3's.
    **dict.fromkeys(
        ("deepseek_v32", "glm_moe_dsa"),
        Family(
            gives_embedding=False,
            gives_last_layer=False,
            records_partial_sums=True,
            scales_float16=True,
        ),
    ),
    # Its highest id is the mean of the residual streams, which the final norm does not take.
    "deepseek_v4": Family(gives_embedding=False, gives_last_layer=False),
}
