"""Start an unchanged vLLM on a CPU, without its compiled kernels. It takes `vllm serve`'s flags.

    VLLM_ENV/bin/python launch_cpu.py MODEL --port 8000

It serves plain requests, captures and drafts, for dense and MoE models with ordinary attention.
The scheduler and the model runner are those of a GPU, whose Triton kernels are interpreted.
"""

import os
import sys
from importlib import import_module
from typing import Any

_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    # These three keep vLLM's own sockets on loopback, and send no usage report.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
# A flag of the user's comes later, and so wins.
_DEFAULT_FLAGS = (
    "--host 127.0.0.1 --enforce-eager --kernel-config.enable_jit_warmup false --block-size 32 "
    "--kv-cache-memory-bytes 1G --max-num-seqs 16"
)


def _write_cache(self: Any, layer: Any, key: Any, value: Any, cache: Any, slots: Any) -> None:
    """The cache is [blocks, heads, block size, key and value]. A negative slot is padding."""
    slots = slots[: len(key)]
    is_real, size, width = slots >= 0, cache.shape[2], key.shape[-1]
    blocks, offsets = slots[is_real] // size, slots[is_real] % size
    cache[blocks, :, offsets, :width] = key[is_real]
    cache[blocks, :, offsets, width:] = value[is_real]


def _attention(
    self: Any,
    layer: Any,
    query: Any,
    key: Any,
    value: Any,
    cache: Any,
    batch: Any,
    output: Any,
    **_: Any,
) -> Any:
    import torch

    if self.logits_soft_cap or self.alibi_slopes is not None or self.sinks is not None:
        raise NotImplementedError("Soft caps, ALiBi and sinks need vLLM's compiled attention.")
    if batch is None:
        return output
    bounds = batch.query_start_loc.tolist()
    for number, known in enumerate(batch.seq_lens.tolist()):
        new = slice(bounds[number], bounds[number + 1])
        positions = torch.arange(known)
        blocks = batch.block_table[number, positions // cache.shape[2]]
        keys, values = cache[blocks, :, positions % cache.shape[2]].transpose(0, 1).chunk(2, -1)
        distance = positions[known - (new.stop - new.start) :, None] - positions
        visible = distance.abs() < (self.sliding_window if self.sliding_window > 0 else known)
        if batch.causal if batch.dynamic_causal is None else batch.dynamic_causal[number]:
            visible &= distance >= 0
        output[new] = torch.nn.functional.scaled_dot_product_attention(
            query[None, new].transpose(1, 2),
            keys[None],
            values[None],
            visible,
            scale=self.scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
    return output


def _experts(output: Any, states: Any, gate_up: Any, down: Any, *rest: Any) -> None:
    from torch.nn.functional import linear, silu

    gate_up_bias, down_bias, weights, chosen, activation, _, weighs_input = rest
    if gate_up_bias is not None or down_bias is not None or activation != "silu" or weighs_input:
        raise NotImplementedError("These experts need vLLM's compiled kernel.")
    total = output.new_zeros(output.shape, dtype=weights.dtype)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, slots = (chosen == expert).nonzero().unbind(1)
        gate, up = linear(states[tokens], gate_up[expert]).chunk(2, -1)
        total[tokens] += linear(silu(gate) * up, down[expert]) * weights[tokens, slots, None]
    output.copy_(total)


def _rms_norm(output: Any, states: Any, weight: Any, epsilon: float) -> None:
    """A DFlash draft norms the keys of all its layers at once, with a row of weights for each."""
    wide = states.float()
    normed = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    output.copy_(normed * (weight[:, None, None] if weight.ndim == 2 else weight))


def _rope(positions: Any, query: Any, key: Any, head_size: int, table: Any, neox: bool) -> None:
    rotary = import_module("vllm.model_executor.layers.rotary_embedding.base").RotaryEmbedding
    results = rotary.forward_static(positions, query, key, head_size, table.shape[-1], table, neox)
    for states, rotated in zip((query, key), results, strict=True):
        if states is not None:
            states.copy_(rotated)


def _stand_in_for_kernels() -> None:
    import torch

    # Layers fetch these while they are built, though they then run in plain torch.
    activations = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new")
    for name in (*activations, "init_cpu_memory_env"):
        setattr(torch.ops._C, name, lambda *_: None)
    custom = import_module("vllm.model_executor.custom_op").CustomOp
    custom.dispatch_forward = lambda op, **_: op.forward_native
    vars(import_module("vllm._custom_ops")).update(
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_fused_moe=_experts,
        cpu_prepack_moe_weight=lambda weight, _: weight,
        rms_norm=_rms_norm,
        rotary_embedding=_rope,
    )
    vars(import_module("vllm.model_executor.layers.utils")).update(
        dispatch_cpu_unquantized_gemm=lambda layer, **_: setattr(
            layer, "cpu_linear", torch.nn.functional.linear
        )
    )
    # Triton's interpreter would take as long over a large vocabulary as over a short prompt.
    vars(import_module("vllm.v1.worker.gpu.sample.logprob")).update(
        compute_token_logprobs=lambda logits, ids: logits.float().log_softmax(1).gather(1, ids)
    )
    # It cannot run the kernel for top-k and top-p at all.
    vars(import_module("vllm.v1.sample.ops.topk_topp_sampler"))["HAS_TRITON"] = False
    attention = import_module("vllm.v1.attention.backends.cpu_attn").CPUAttentionBackendImpl
    attention.forward, attention.do_kv_cache_update = _attention, _write_cache


def _stand_in_for_cuda() -> None:
    """vLLM has stand-ins for CUDA's streams and events. Its connector needs two more."""
    import torch

    # torchvision's own library does not load beside a CPU torch, and its import wants these.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    import_module("vllm.v1.worker.cpu.shm")._EventPlaceholder.query = lambda _: True
    allocate = torch.empty_like
    vars(torch)["empty_like"] = lambda *a, **kw: allocate(*a, **kw | {"pin_memory": False})


def _import_only_once() -> None:
    """Start no new interpreter, which would take long and lack the stand-ins."""
    registry = import_module("vllm.model_executor.models.registry")
    vars(registry)["_run_in_subprocess"] = lambda function: function()
    # The CPU platform asks for spawn so that it can preload an OpenMP for its compiled kernels.
    import_module("vllm.envs").environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: (
        "fork"
    )


if __name__ == "__main__":
    # Only with no visible device does vLLM keep a Triton that has no driver.
    os.environ.update(_ENVIRONMENT | dict(os.environ), CUDA_VISIBLE_DEVICES="")
    _stand_in_for_cuda()
    _stand_in_for_kernels()
    _import_only_once()
    sys.argv[1:] = ["serve", *sys.argv[1:2], *_DEFAULT_FLAGS.split(), *sys.argv[2:]]
    import_module("vllm.entrypoints.cli.main").main()
