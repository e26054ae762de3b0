"""The transformers engine: loads the target, and computes each prompt's hidden states."""

import contextlib
import dataclasses
import gc
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from pydantic import JsonValue
from torch.nn.attention import SDPBackend, sdpa_kernel

from speccache import (
    CaptureError,
    CaptureSettings,
    Head,
    Prompt,
    Reporter,
    SpeccacheError,
    UsageError,
)
from speccache.plugin import Completion, OutOfMemoryError, Producer, Reject
from speccache_forward import decoding, introspection, loading
from speccache_forward.forwards import Forwards
from speccache_forward.head import describe_head
from speccache_forward.head_files import read_head
from speccache_forward.internals import is_out_of_memory
from speccache_forward.out_of_memory import Retrier, require_room
from speccache_forward.packed_families import find_separation
from speccache_forward.packing import enable_packing
from speccache_forward.recipe import make_recipe
from speccache_forward.recording import Recorder, Values
from speccache_forward.runner import Runner
from speccache_forward.self_checks import check_causal_and_separate, check_separate_at_length
from speccache_forward.target import StoredTarget, Target
from speccache_topk import Policy, Sampler, Scorer

# Members of the identity that the plans of release 0.1.0 lack.
_NEWER_IDENTITY = ("kernel_packages", "mxfp4")
# Not cuDNN's, which torch prefers on some GPUs: it compiles anew for every length of a sample.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ForwardProducer(Producer):
    def __init__(self, settings: CaptureSettings) -> None:
        self._settings = settings = settings.with_sampling_defaults()
        self._target = target = Target(settings)
        if target.unrunnable and not settings.dry_run:
            raise UsageError(target.unrunnable)
        if settings.generate:
            decoding.check_generation(settings, target)
        if settings.fsdp > 1 or settings.ep > 1:
            from speccache_forward.sharding import check_layout

            check_layout(settings, target)
        self.collective = settings.fsdp > 1
        self._scorer = Scorer.from_settings(settings)
        self._sampler = (
            Sampler(Policy.from_settings(settings), seed=settings.sampling_seed or 0)
            if settings.generate
            else None
        )
        self.recipe = make_recipe(settings, target, self._scorer, self._sampler)
        self._runner: Runner | None = None
        self._forwards: Forwards | None = None
        self._retrier: Retrier | None = None

    def resume(self, pinned: Mapping[str, JsonValue]) -> None:
        if "remote_code" in pinned and not self._target.runs_remote_code:
            self._target = Target(self._settings, prefer_remote_code=True)
        if "packing" not in pinned:
            self._target.options = self._target.options.model_copy(update={"packing": 1})
        self.recipe = make_recipe(self._settings, self._target, self._scorer, self._sampler)
        identity, warnings = dict(self.recipe.identity), list(self.recipe.warnings)
        for name in _NEWER_IDENTITY:
            if name not in pinned and (value := identity.pop(name, None)):
                warnings.append(
                    f"The cache does not record {name}, which is {value} in this run. If that has "
                    "changed, the new shards differ from the old ones by rounding."
                )
        self.recipe = dataclasses.replace(self.recipe, identity=identity, warnings=warnings)

    def check(self, reporter: Reporter) -> None:
        # A sharded rank cannot retry: the others are in the middle of the forward's collectives.
        self._retrier = None if self.collective else Retrier(reporter)

    @torch.no_grad()
    def load(self) -> None:
        try:
            with self._running():
                self._load()
        except ImportError as error:
            # transformers looks for some kernels only at the first forward.
            raise CaptureError(
                f"transformers lacks a kernel for --model {self._target.checkpoint.name} "
                f"({error}). Its FP8 kernels come from the hub, so run once with a network. Or "
                "give the model's bf16 checkpoint, and a new --out."
            ) from None

    def _load(self) -> None:
        target = self._target
        self._runner = runner = self._make_runner()
        self._require_same_weights()
        try:
            probe = introspection.probe(runner.model, runner.logits, target.probe_ids())
        except (AttributeError, TypeError, ValueError) as error:
            if isinstance(error, SpeccacheError):
                raise
            raise CaptureError(
                f"{type(runner.model).__name__} cannot run on tokens alone ({error}). If it needs "
                "an image or audio, save its language model by itself, and give that."
            ) from error
        if separation := find_separation(runner.model, target):
            enable_packing(runner, separation)
        fields, packing = self.recipe.fields, target.options.packing
        recorder = Recorder(runner, fields, probe.final_norm, separation, target.device, packing)
        check_causal_and_separate(runner, recorder, probe)
        needs_head = target.options.store_head or self._scorer or self._sampler
        head = describe_head(runner, probe) if needs_head else None
        names = [field.name for field in self.recipe.fields]
        norm_is_stated = head is None or head.info.norm is not None
        if "last_hidden_prenorm" in names and not (probe.final_norm and norm_is_stated):
            raise CaptureError(
                f"{type(runner.model).__name__} has no final norm of a kind that a cache can "
                "state. Leave prenorm out of --fields, and give a new --out."
            )
        self._forwards = Forwards(
            runner=runner,
            recorder=recorder,
            field_names=names,
            device=target.device,
            packing=packing,
            scorer=self._scorer,
            head=head,
            vocab_size=self.tokenizer.size if self.tokenizer else target.info.vocab_size,
        )

    def head(self) -> Head:
        assert self._forwards is not None and self._forwards.head is not None
        return self._forwards.head

    def read_head(self) -> Head:
        with contextlib.suppress(UsageError):
            if (head := read_head(StoredTarget(self._settings))).info.norm is not None:
                return head
        # This family does not run with its layers skipped. Streamed, it is never in memory whole.
        streamed = ForwardProducer(self._settings.model_copy(update={"stream_layers": True}))
        with contextlib.closing(streamed):
            return Producer.read_head(streamed)

    @torch.no_grad()
    def check_memory(self, prompts: Iterable[Prompt]) -> None:
        forwards = self._forwards
        assert forwards is not None
        whole = self._sampler is None or decoding.needs_whole_forward(forwards)

        def length(prompt: Prompt) -> int:
            return prompt.planned_length if whole else len(prompt)

        if longest := max(filter(self._is_allowed, prompts), key=length, default=None):
            device, search = self._target.device, not self.collective
            with self._running():
                require_room(forwards.values, longest, length(longest), device, search=search)
                if whole:
                    ids = np.resize(longest.input_ids, length(longest))
                    check_separate_at_length(forwards.runner, forwards.recorder, ids)
        forwards.runner.begin()

    @torch.no_grad()
    def forward(self, batch: Sequence[Prompt]) -> Iterator[Values | Completion | Reject]:
        allowed = list(filter(self._is_allowed, batch))
        retrier = self._retrier
        results = retrier.results(self._compute, allowed) if retrier else self._compute(allowed)
        with self._running():
            for prompt in batch:
                if self._is_allowed(prompt):
                    yield next(results)
                else:
                    detail = f"{prompt.planned_length} tokens"
                    yield Reject(id=prompt.id, reason="past reject_longer_than", detail=detail)
        # Such weights are mapped, or read again and again. The shard is not yet published.
        if self._target.device.type == "cpu" or self._settings.stream_layers:
            self._require_same_weights()

    def useful_share(self) -> float:
        return self._runner.useful_share() if self._runner else 1.0

    @torch.no_grad()
    def idle(self) -> bool:
        assert self._runner is not None
        with self._running():
            return self._runner.idle()

    @torch.no_grad()
    def finish(self) -> None:
        assert self._runner is not None
        self._runner.finish()

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = self._forwards = None
        if self._target.device.type == "cuda":
            gc.collect()  # The model and its hooks refer to each other.
            torch.cuda.empty_cache()

    def _is_allowed(self, prompt: Prompt) -> bool:
        limit = self._target.options.reject_longer_than
        return limit is None or prompt.planned_length <= limit

    def _compute(self, batch: Sequence[Prompt]) -> Iterator[Values | Completion | Reject]:
        assert self._forwards is not None
        # A window gives an answer that it has kept as a part of the prompt.
        if self._sampler is None or not any(prompt.max_new_tokens for prompt in batch):
            yield from self._forwards.values(batch)
        else:
            stop_ids = self.tokenizer.eos_ids if self.tokenizer else ()
            for prompts in decoding.cut_batches(batch, decoding.batch_budget(self._target)):
                yield from decoding.complete(self._forwards, self._sampler, prompts, stop_ids)

    def _make_runner(self) -> Runner:
        target = self._target
        if target.device.type == "cuda":
            torch.cuda.set_device(target.device)
        if self._settings.fsdp > 1:
            from speccache_forward.sharding import ShardedRunner

            return ShardedRunner(self._settings, target)
        if self._settings.stream_layers:
            from speccache_forward.layer_weights import LayerWeights
            from speccache_forward.streaming import StreamingRunner

            weights = LayerWeights(target)
            return StreamingRunner(weights, target.options.block_tokens, target.device)
        return Runner(loading.load_whole_model(target))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with sdpa_kernel(_ATTENTION_KERNELS):
                yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                self._refuse_mixed_dtypes(error)
                raise
            resumes, restarts = "--fsdp on more ranks or --stream-layers", "--max-length"
            if self._settings.stream_layers:
                resumes = "a lower --engine-option block_tokens=N"
            elif self._settings.generate:
                resumes, restarts = "--fsdp on more ranks", "--engine-option decode_tokens=N"
            if self._forwards is not None and self._forwards.recorder.separation:
                restarts += ", or --engine-option pack=false,"
            raise OutOfMemoryError(
                f"{self._target.device} ran out of memory. Run the command again with more free "
                f"memory, with {resumes}, or with --engine-option reject_longer_than=N to leave "
                f"out samples of over N tokens: it resumes. Or give a lower {restarts} and a new "
                "--out."
            ) from None

    def _refuse_mixed_dtypes(self, error: Exception) -> None:
        """transformers keeps some modules in float32, which breaks a few families' forwards."""
        name = self._target.dtype_name
        wider = {"float16": "bfloat16", "bfloat16": "float32"}.get(name)
        # torch gives this error no type of its own.
        if wider and re.search("same dtype|expected scalar type", str(error)):
            raise CaptureError(
                f"transformers cannot run --model {self._target.checkpoint.name} in {name} "
                f"({error}). Give --dtype {wider}, and a new --out."
            ) from None

    def _require_same_weights(self) -> None:
        checkpoint = self._target.checkpoint
        if checkpoint.weight_hashes() != self.recipe.identity["weights"]:
            raise CaptureError(
                f"The weights of --model {checkpoint.name} changed during the capture. No shard "
                "has the new ones: put the old ones back, and run the command again."
            )
