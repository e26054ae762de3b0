"""A target sharded over ranks by FSDP2, with or without expert parallelism."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.distributed.configuration_utils import DistributedConfig

from speccache import CaptureError, CaptureSettings, UsageError
from speccache.plugin import Rank, wait_for_gloo_at_exit
from speccache_forward import internals, weight_check
from speccache_forward.introspection import find_experts, find_layers
from speccache_forward.loading import load_model
from speccache_forward.runner import Runner
from speccache_forward.sharded_loading import load_shards
from speccache_forward.target import Target

_DUMMY_TOKENS = 8


def check_layout(settings: CaptureSettings, target: Target) -> None:
    """Refuse a layout that cannot run. A dry run may check one for more ranks than it has."""
    fsdp, ep = settings.fsdp, settings.ep
    if fsdp % ep:
        raise UsageError(
            f"--ep {ep} must divide --fsdp {fsdp}: the experts are spread over ranks that share "
            f"one model. Give --fsdp {ep} or a multiple. Tensor and pipeline parallelism are not "
            "offered."
        )
    experts = target.count_experts() if ep > 1 else 0
    if ep > 1 and not experts:
        raise UsageError(
            f"--ep: transformers' {target.info.model_type} has no experts that are chosen by id, "
            "so no tokens can be sent to them. Leave out --ep."
        )
    if experts % ep:
        raise UsageError(
            f"--ep {ep} must divide the model's {experts} routed experts. Give another, or leave "
            "it out."
        )
    if ep > 1 and not _rules_for_experts(target.skeleton.ep_plan):
        raise UsageError(
            f"transformers has no expert parallelism for {target.info.model_type}. Leave out --ep."
        )
    if fsdp == 1:
        return
    if settings.stream_layers:
        raise UsageError(
            "--stream-layers is for a whole model on each rank. Leave out it or --fsdp."
        )
    if settings.dry_run:
        return
    world_size = Rank.find().world_size
    if world_size % fsdp:
        raise UsageError(
            f"--fsdp {fsdp} needs {fsdp} ranks or a multiple, and this job has {world_size}. "
            "Launch it with torchrun, srun or mpirun, or change --fsdp."
        )
    if not dist.is_initialized() and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(
            "--fsdp needs MASTER_ADDR and MASTER_PORT. Launch the job with torchrun, or set them "
            "on every rank to the address of rank 0's node and a free port."
        )
    if settings.device not in (None, target.device.type):
        raise UsageError(
            f"With --fsdp, each rank needs a GPU of its own, not {target.device}. Leave "
            "out --device, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )


class ShardedRunner(Runner):
    """Every forward is a collective, so a rank that has run out of work makes dummy ones."""

    def __init__(self, settings: CaptureSettings, target: Target) -> None:
        self._device = device = target.device
        self._has_finished = False
        self._own_rows = self._awaited_rows = 0
        names = {module: name for name, module in target.skeleton.named_modules()}
        # Stated here, since the default plan knows the layers only by their commonest name.
        every_layer = names[find_layers(target.skeleton)[0]].removesuffix("0") + "*"
        timeout = datetime.timedelta(seconds=settings.stall_timeout)
        with contextlib.ExitStack() as cleanup, _naming_lost_ranks():
            if not dist.is_initialized():
                rank = Rank.find()
                dist.init_process_group(
                    "nccl" if device.type == "cuda" else "gloo",
                    rank=rank.number,
                    world_size=rank.world_size,
                    timeout=timeout,
                )
                cleanup.callback(self._destroy, None)
            wait_for_gloo_at_exit()
            # On the host: it waits for no kernel, and notices a dead peer at once.
            self._host_group = dist.new_group(backend="gloo", timeout=timeout)
            cleanup.callback(self._destroy, self._host_group)
            layout = DistributedConfig(
                fsdp_size=settings.fsdp,
                fsdp_plan={every_layer: "free_full_weight"},
                ep_size=settings.ep,
                dp_replicate_size=dist.get_world_size() // settings.fsdp,
            )
            with (
                internals.sharding_on(device),
                internals.keeping_expert_rules(_rules_for_experts),
                internals.loading_through(load_shards),
            ):
                # It comes frozen: only so does FSDP2 take fp32 and bf16 parameters in one layer.
                super().__init__(load_model(target, distributed_config=layout))
            self._check_weights(target, "--fsdp and --ep" if settings.ep > 1 else "--fsdp")
            _gather_leaves(self.model)
            self._cleanup = cleanup.pop_all()

    def whole(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.full_tensor() if isinstance(weight, DTensor) else weight.detach().clone()

    def gather_once(self, module: torch.nn.Module) -> None:
        """Each call of a sharded child is a collective, and the ranks' packs differ in samples."""
        inner = [m for m in module.modules() if isinstance(m, FSDPModule) and m is not module]

        def gather(*unused: Any) -> None:
            for child in inner:
                child.unshard()

        def free(*unused: Any) -> None:
            for child in inner:
                child.reshard()

        for child in inner:
            child.set_reshard_after_forward(False, recurse=False)
        module.register_forward_pre_hook(gather)
        module.register_forward_hook(free)

    def useful_share(self) -> float:
        return self._own_rows / self._awaited_rows if self._awaited_rows else 1.0

    def begin(self) -> None:
        self._own_rows = self._awaited_rows = 0

    def idle(self) -> bool:
        return self._serve_others(finished=False)[0]

    def finish(self) -> None:
        while self._serve_others(finished=True)[1]:
            pass
        self._has_finished = True

    def close(self) -> None:
        super().close()
        self._cleanup.close()

    def _check_weights(self, target: Target, flag: str) -> None:
        """The ranks divide the reading of the reference, and all compare all of it."""
        names, size = list(weight_check.weights_to_check(self.model)), dist.get_world_size()
        reference = weight_check.Reference(target, names[dist.get_rank() :: size], flag)
        parts: list[Any] = [None] * size
        # The mesh's own groups have torch's short timeout, so the ranks meet in ours first.
        dist.all_gather_object(parts, reference.hashes, group=self._host_group)
        reference.hashes = {name: value for part in parts for name, value in part.items()}
        reference.require_same_weights(self.model, names)
        reference.require_same_buffers(self.model)

    def _destroy(self, group: Any) -> None:
        # After a failure NCCL would wait for ranks that are in a collective, and hide the error.
        if self._has_finished or self._device.type == "cpu":
            dist.destroy_process_group(group)

    def _call(self, **inputs: Any) -> Any:
        with _naming_lost_ranks():
            rows = inputs["input_ids"].numel()
            self._awaited_rows += self._agree_on_step(rows, finished=False)[0]
            self._own_rows += rows
            return super()._call(**inputs)

    def _serve_others(self, *, finished: bool) -> tuple[bool, bool]:
        """Take one step without work. Return whether any rank had work, and whether any goes on."""
        with _naming_lost_ranks():
            rows, anyone_goes_on = self._agree_on_step(0, finished=finished)
            if rows:
                dummy = torch.ones((1, _DUMMY_TOKENS), dtype=torch.int64, device=self._device)
                super()._call(input_ids=dummy)
        return rows > 0, anyone_goes_on

    def _agree_on_step(self, rows: int, *, finished: bool) -> tuple[int, bool]:
        """All-reduce the rows of the step's largest forward, and whether any rank is unfinished."""
        most = torch.tensor([rows, not finished], device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, group=self._host_group)
        return int(most[0]), bool(most[1])


def _rules_for_experts(plan: dict[str, str]) -> dict[str, str]:
    """Gemma 4's plan also splits its dense MLPs, which takes ranks that all have the same batch."""
    experts = tuple(f"{name}." for name, style in plan.items() if style == "ep_dispatch_experts")
    return {name: style for name, style in plan.items() if f"{name}.".startswith(experts)}


def _gather_leaves(model: Any) -> None:
    """Gather the small modules that transformers shards apart, for being kept in float32.

    FSDP gathers a module when it is called, and Inkling reads such weights without a call.
    """
    experts = find_experts(model).values()
    for layer in find_layers(model):
        for module in layer.modules():
            if (
                isinstance(module, FSDPModule)
                and module not in experts
                and not [*module.children()]
            ):
                module.unshard()


@contextlib.contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo's errors have no type of their own.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise CaptureError(
            f"Another rank has died or stalled ({' '.join(str(error).split())[:200]}). What was "
            "published is safe: run the command again, on any number of ranks."
        ) from None
