"""Start an unchanged SGLang on a CPU, without its compiled kernels. It takes SGLang's own flags.

    SGLANG_ENV/bin/python launch_cpu.py --model-path MODEL --port 30000

It serves plain requests, captures, and an EAGLE3 or STANDALONE draft as one greedy chain.
"""

import copy
import importlib
import os
import signal
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    # These two keep SGLang's own sockets on loopback.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
}
# A flag of the user's comes later, and so wins.
_DEFAULT_FLAGS = (
    "--device cpu --host 127.0.0.1 --attention-backend torch_native --max-total-tokens 16384 "
    "--mem-fraction-static 0.5 --sleep-on-idle"
)
_CHAIN_FLAGS = (
    "--speculative-eagle-topk 1 --speculative-num-steps 3 --speculative-num-draft-tokens 4"
)


class _Kernels(types.ModuleType):
    """Stands for sgl_kernel. SGLang imports many of its names, and calls only these few."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"This needs SGLang's compiled kernel {name}.")

        return missing

    @staticmethod
    def assign_req_to_token_pool_cpu(*args: Any) -> None:
        for in_table, in_list in _spans(*args[:5]):
            in_table.copy_(in_list)

    @staticmethod
    def assign_extend_cache_locs_cpu(*args: Any) -> None:
        for in_table, in_list in _spans(*args[:5]):
            in_list.copy_(in_table)

    @classmethod
    def assign_draft_cache_locs_contiguous_cpu(cls, *args: Any) -> None:
        rows, table, lengths, slots, _, _, steps = args
        cls.assign_extend_cache_locs_cpu(rows, table, lengths, lengths + steps, slots)

    @staticmethod
    def build_tree_kernel_efficient_cpu(*args: Any) -> None:
        lengths, _, positions, nodes, children = args[2:7]
        count, depth = nodes.shape
        steps = nodes.new_tensor(range(depth))
        positions.copy_((lengths[:, None] + steps).flatten())
        nodes.copy_(nodes.new_tensor(range(count))[:, None] * depth + steps)
        children[:, :-1] = steps[1:]

    @staticmethod
    def verify_tree_greedy_cpu(**given: Any) -> None:
        nodes, wanted = given["retrive_index"], given["target_predict"]
        counts = (given["candidates"][:, 1:] == wanted[:, :-1]).cumprod(1).sum(1)
        given["accept_token_num"].copy_(counts)
        for row, count in enumerate(counts.tolist()):
            kept = nodes[row, : count + 1]
            given["accept_index"][row, : count + 1] = kept
            given["predicts"][kept] = wanted[row, : count + 1].to(given["predicts"].dtype)

    @staticmethod
    def fill_bonus_tokens_cpu(tokens: Any, counts: Any, bonus: Any, stride: int) -> None:
        bonus.copy_(tokens.view(-1, stride).gather(1, counts.long()[:, None] - 1)[:, 0])

    @staticmethod
    def copy_all_layer_kv_cache_cpu(pointers: Any, strides: Any, to: Any, source: Any) -> None:
        if not to.equal(source):
            raise NotImplementedError("Only a chain's accepted tokens are already in place.")


def _spans(rows: Any, table: Any, starts: Any, ends: Any, slots: Any) -> Any:
    """Pair each request's range of the token table with its part of a flat list of slots."""
    done = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        yield table[row, start:end], slots.view(-1)[done : done + end - start]
        done += end - start


def _stand_in_for_kernels() -> None:
    import torch

    # torchvision's own library does not load beside a CPU torch, and its import wants these.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    sys.modules["sgl_kernel"] = _Kernels("sgl_kernel")


def _unpin_host_memory() -> None:
    """Routed experts are kept in memory that SGLang would pin through CUDA."""
    import torch

    pools = importlib.import_module("sglang.srt.mem_cache.pool_host.common")
    pools.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, device, **_: torch.empty(
        dims, dtype=dtype, device=device
    )


def _teach_attention_to_speculate() -> None:
    attention = importlib.import_module("sglang.srt.layers.attention.torch_native_backend")
    factory = importlib.import_module("sglang.srt.speculative.draft_utils").DraftBackendFactory
    backend = attention.TorchNativeAttnBackend
    extend, create = backend.forward_extend, factory._create_backend

    def extend_or_verify(
        self: Any, q: Any, k: Any, v: Any, layer: Any, *rest: Any, **more: Any
    ) -> Any:
        batch, *rest_of_args = rest
        if batch.forward_mode.is_target_verify():
            batch, known = copy.copy(batch), batch.seq_lens
            batch.extend_prefix_lens = known
            batch.extend_seq_lens = known.new_full(known.shape, batch.spec_info.draft_token_num)
            batch.seq_lens = known + batch.extend_seq_lens
        return extend(self, q, k, v, layer, batch, *rest_of_args, **more)

    def step_backend(runner: Any, drafted: int) -> Any:
        step = backend(runner)
        decode = step.forward_decode

        def see_drafted(q: Any, k: Any, v: Any, layer: Any, batch: Any, *a: Any, **kw: Any) -> Any:
            batch = copy.copy(batch)
            batch.seq_lens = batch.seq_lens + drafted
            return decode(q, k, v, layer, batch, *a, **kw)

        step.forward_decode = see_drafted
        return step

    def create_backend(self: Any, name: str, makers: Any, *args: Any, **more: Any) -> Any:
        if self.topk != 1:
            raise ValueError("On a CPU a draft is one chain: give --speculative-eagle-topk 1.")
        runner = self.draft_model_runner
        made = backend(runner)
        if more.get("stamps_children"):
            made.attn_backends = [
                step_backend(runner, drafted) for drafted in range(1, self.speculative_num_steps)
            ]
        makers = makers | {"torch_native": lambda: ("torch_native", made)}
        return create(self, name, makers, *args, **more)

    backend.forward_extend, factory._create_backend = extend_or_verify, create_backend


def _prepare(flags: list[str]) -> list[str]:
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    _stand_in_for_kernels()
    if "--enable-return-routed-experts" in flags:
        _unpin_host_memory()
    if any(flag.startswith("--speculative-draft-model") for flag in flags):
        _teach_attention_to_speculate()
        flags = [*_CHAIN_FLAGS.split(), *flags]
    return [*_DEFAULT_FLAGS.split(), *flags]


def _serve(flags: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="sglang-") as folder:
        # torch's TCP store would listen on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        launch = importlib.import_module("sglang.launch_server")
        arguments = importlib.import_module("sglang.srt.server_args").prepare_server_args(flags)
        try:
            launch.run_server(arguments)
        finally:
            utilities = importlib.import_module("sglang.srt.utils")
            utilities.kill_process_tree(os.getpid(), include_parent=False)


# SGLang spawns its scheduler, which imports this file again under the second name.
if __name__ in ("__main__", "__mp_main__"):
    _flags = _prepare(sys.argv[1:])
    if __name__ == "__main__":
        _serve(_flags)
