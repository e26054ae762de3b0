"""The producer that gets hidden states, routes and answers from SGLang servers."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from speccache import (
    CaptureError,
    CaptureSettings,
    Head,
    PreflightError,
    Prompt,
    Reporter,
    UsageError,
)
from speccache.plugin import Completion, Producer, Reject, hidden_fields
from speccache_forward import StoredTarget, base_recipe, choose_device, read_head
from speccache_server import BadValuesError, RequestPipeline, ServerPool
from speccache_sglang.generation import AnswerGenerator
from speccache_sglang.inspector import SGLangInspector
from speccache_sglang.launch import API, Requirements
from speccache_sglang.options import read_options
from speccache_sglang.prefill import JSON_VALUE_BYTES, CheckedServer, Values, prefill
from speccache_topk import Answer, Policy, Scorer

_RESUMES = "What was published is safe: run the same command again, and it resumes."
# So many results may wait behind a slow one, for each request in flight.
_PENDING_PER_SLOT = 4


@dataclasses.dataclass(frozen=True)
class _ServedSample:
    #: With its answer's tokens, if one was generated.
    whole: Prompt
    answer: Answer | None = None
    values: Values = dataclasses.field(default_factory=dict)


class SGLangProducer(Producer):
    looks_ahead = True

    def __init__(self, settings: CaptureSettings) -> None:
        self._settings = settings = settings.with_sampling_defaults()
        self._urls = API.parse_urls(settings.url)
        self._options = options = read_options(settings)
        self._target = target = StoredTarget(settings)
        self._scorer = Scorer.from_settings(settings)
        self._device = choose_device(settings) if self._scorer else torch.device("cpu")
        recipe = base_recipe(
            _without_last_layer(settings, target),
            target,
            self._scorer,
            store_head=options.store_head,
        )
        self._needs = Requirements.find(settings, target, options, recipe.fields)
        decisive = options.model_dump(include={"kv_cache_dtype", "aux_method"}, exclude_none=True)
        policy = vars(Policy.from_settings(settings)) if settings.generate else {}
        # The servers' versions are filled in by `check`.
        self._environment: dict[str, str] = {}
        self.recipe = dataclasses.replace(
            recipe,
            identity={**recipe.identity, **policy, "engine_options": decisive},
            origin={**recipe.origin, **self._declared_kv_cache()},
            environment=self._environment,
            server_command=self._needs.command(self._urls),
        )
        self._reporter = Reporter()
        self._head: Head | None = None
        self._generator: AnswerGenerator | None = None
        self._open = contextlib.ExitStack()

    def check(self, reporter: Reporter) -> None:
        self._reporter = reporter
        if self._declared_kv_cache():
            reporter.warn(
                f"--model declares a KV cache in {self._needs.kv_dtype}, so the states are those "
                "of a server that has one. The cache's origin records that."
            )
        with contextlib.closing(self):
            servers = self._connect(dry_run=self._settings.dry_run)
        self._environment["sglang"] = ", ".join(sorted({server.info.version for server in servers}))
        for url, cause in self._inspector.json_causes.items():
            if self._options.transport == "auto":
                reporter.warn(f"States from {url} travel as JSON, which is slower, since {cause}.")
        for server in servers:
            if problem := self._inspector.length_problem(server, self._needs.max_length or 0):
                reporter.warn(
                    f"The server at {server.connection.url} would stop the capture at a long "
                    f"sample. {problem} Or give --max-length."
                )

    def load(self) -> None:
        settings, vocab_size = self._settings, self._target.info.vocab_size
        self._num_tokens = min(self.tokenizer.size, vocab_size) if self.tokenizer else vocab_size
        if self._options.store_head:
            self._head = read_head(self._target)
        if self._scorer is not None:
            # Most CPUs multiply 16-bit floats far more slowly.
            dtype = torch.float32 if self._device.type == "cpu" else self._target.dtype
            with self._explaining_out_of_memory():
                self._scoring_head = self.head().for_logits().to(self._device, dtype)
        if settings.generate:
            stop_ids = self.tokenizer.eos_ids if self.tokenizer else ()
            policy = Policy.from_settings(settings)
            self._generator = AnswerGenerator(policy, stop_ids, self._num_tokens, vocab_size)
        self._connect(dry_run=False)

    def head(self) -> Head:
        assert self._head is not None
        return self._head

    def forward(self, batch: Sequence[Prompt]) -> Iterator[Values | Completion | Reject]:
        return self.stream(batch)

    def stream(self, prompts: Iterable[Prompt]) -> Iterator[Values | Completion | Reject]:
        slot = 1 / (_PENDING_PER_SLOT * self._options.concurrency * len(self._urls))
        checked = map(self._require_known_tokens, prompts)
        samples: Iterable[_ServedSample | Reject] = map(_ServedSample, checked)
        if self._generator is not None:
            samples = self._pipeline.map(self._generate, checked, share=lambda _: slot)
        try:
            for sample in self._pipeline.map(
                self._prefill, samples, share=lambda sample: max(slot, self._buffer_share(sample))
            ):
                yield sample if isinstance(sample, Reject) else self._finish(sample)
        except (CaptureError, PreflightError) as error:
            raise CaptureError(f"{error} {_RESUMES}") from None

    def close(self) -> None:
        self._open.close()

    def _declared_kv_cache(self) -> dict[str, str]:
        """This is not part of the identity, which already has the checkpoint that decides it."""
        dtype = self._needs.kv_dtype
        is_declared = not self._options.kv_cache_dtype and dtype != self._target.dtype_name
        return {"kv_cache_dtype": dtype} if is_declared else {}

    def _connect(self, *, dry_run: bool) -> list[CheckedServer]:
        self._inspector = inspector = SGLangInspector(self._needs, self._probe)
        self._open.callback(inspector.close)
        self._pool = pool = ServerPool(self._urls, API, inspector, self._options, self._reporter)
        self._pipeline = RequestPipeline()
        self._open.callback(self._pipeline.close, pool.close)
        command = self._needs.command(self._urls)
        self._servers = self._pipeline.run(pool.connect(command, dry_run=dry_run))
        return self._servers

    async def _probe(self, server: CheckedServer) -> None:
        ids = self._target.probe_ids().numpy()
        await prefill(server, ids, self._needs, self._head)
        if self._generator is not None:
            await self._generator.require_tempered_logprobs(server, ids.tolist())

    def _require_known_tokens(self, prompt: Prompt) -> Prompt:
        """An id outside the vocabulary would kill the server."""
        ids = prompt.input_ids
        if not len(ids) or ids.min() < 0 or ids.max() >= self._target.info.vocab_size:
            raise UsageError(f"Sample {prompt.id!r} is empty, or has an id outside the vocabulary.")
        return prompt

    def _buffer_share(self, sample: _ServedSample | Reject) -> float:
        if isinstance(sample, Reject):
            return 0
        slots = 1 + max(len(server.info.layers) for server in self._servers)
        # Rows lie in two places at once while they are read: a file or the reply, and a tensor.
        size = (
            JSON_VALUE_BYTES + 4 if self._inspector.json_causes else 2 * self._target.dtype.itemsize
        )
        values = len(sample.whole) * slots * self._target.info.hidden_size
        return values * size / (self._options.buffer_mb * 1e6)

    async def _generate(self, prompt: Prompt) -> _ServedSample | Reject:
        assert self._generator is not None
        try:
            answer = await self._generator.answer(self._pool, prompt)
        except BadValuesError as error:
            return Reject(id=prompt.id, reason=str(error))
        ids = np.concatenate([prompt.input_ids, answer.token_ids])
        return _ServedSample(Prompt(prompt.id, ids, np.arange(len(ids)) >= len(prompt)), answer)

    async def _prefill(self, sample: _ServedSample | Reject) -> _ServedSample | Reject:
        if isinstance(sample, Reject):
            return sample
        whole = sample.whole
        work = partial(prefill, ids=whole.input_ids, needs=self._needs, head=self._head)
        try:
            values = await self._pool.call(work, whole.id, len(whole))
        except BadValuesError as error:
            return Reject(id=whole.id, reason=str(error), detail="in the server's reply, and again")
        return dataclasses.replace(sample, values=values)

    @torch.no_grad()
    def _finish(self, sample: _ServedSample) -> Values | Completion:
        values, answer, scorer = sample.values, sample.answer, self._scorer
        if scorer is not None:
            with self._explaining_out_of_memory():
                ids, logprobs = scorer.score(
                    values["last_hidden"].to(self._device),
                    torch.from_numpy(sample.whole.loss_mask),
                    self._logits,
                    self._num_tokens,
                )
            values |= {"topk_ids": ids, "topk_logprobs": logprobs}
            if answer and answer.rows and scorer.policy is not None:
                drawn = slice(-len(answer.token_ids) - 1, -1), slice(answer.rows.ids.shape[1])
                ids[drawn], logprobs[drawn] = (part.to(self._device) for part in answer.rows)
        values = {field.name: values[field.name] for field in self.recipe.fields}
        return Completion(answer.token_ids, answer.finish_reason, values) if answer else values

    def _logits(self, last_hidden: torch.Tensor) -> torch.Tensor:
        head = self._scoring_head
        return head.logits(last_hidden.to(head.weight.dtype))[..., : self._num_tokens]

    @contextlib.contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise CaptureError(
                f"{self._device} has no room to score top-k. Give another --device, or lower the "
                "--mem-fraction-static of a server on it."
            ) from None


def _without_last_layer(settings: CaptureSettings, target: StoredTarget) -> CaptureSettings:
    """A shallow model's default layers include its last, which SGLang does not give."""
    if settings.layers is not None or "aux_hidden" not in settings.fields:
        return settings
    (aux, *_) = hidden_fields(settings, target.info, target.dtype_name)
    layers = tuple(n for n in aux.layers or () if n != target.info.num_layers - 1)
    return settings.model_copy(update={"layers": layers or aux.layers})
