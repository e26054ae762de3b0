"""The producer that gets hidden states, routes and answers from servers."""

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic

import numpy as np
import torch
from numpy.typing import NDArray

from speccache import CaptureError, Head, PreflightError, Prompt, Reporter, UsageError
from speccache.plugin import Completion, Producer, Reject
from speccache_forward import choose_device, read_head
from speccache_server.connection import BadValuesError
from speccache_server.generation import AnswerGenerator
from speccache_server.pipeline import RequestPipeline
from speccache_server.pool import Checked, Inspector, ServerPool
from speccache_server.requirements import ServerRequirements
from speccache_topk import Answer, Policy

Values = dict[str, torch.Tensor]

_RESUMES = "What was published is safe: run the same command again, and it resumes."
# So many results may wait behind a slow one, for each request in flight.
_PENDING_PER_SLOT = 4


@dataclasses.dataclass(frozen=True)
class _ServedSample:
    #: With its answer's tokens, if one was generated.
    whole: Prompt
    answer: Answer | None = None
    values: Values = dataclasses.field(default_factory=dict)


class ServerProducer(Producer, Generic[Checked]):
    """A server first generates a sample's answer, if any, and then prefills the whole sample."""

    looks_ahead = True

    def __init__(
        self,
        needs: ServerRequirements[Any],
        generator_class: type[AnswerGenerator[Checked]],
        *,
        decisive_options: set[str],
        origin: Mapping[str, str] | None = None,
    ) -> None:
        """`decisive_options` name the engine options that are part of the cache's identity."""
        self._requirements, self._generator_class = needs, generator_class
        self._options, self._target, self._scorer = needs.options, needs.target, needs.scorer
        settings = needs.settings
        self._device = choose_device(settings) if self._scorer else torch.device("cpu")
        decisive = needs.options.model_dump(include=decisive_options, exclude_none=True)
        policy = vars(Policy.from_settings(settings)) if settings.generate else {}
        # The servers' versions are filled in by `check`.
        self._environment: dict[str, str] = {}
        self.recipe = dataclasses.replace(
            needs.recipe,
            identity={**needs.recipe.identity, **policy, "engine_options": decisive},
            origin={**needs.recipe.origin, **(origin or {})},
            environment=self._environment,
            server_command=needs.command(),
        )
        self._reporter = Reporter()
        self._head: Head | None = None
        self._generator: AnswerGenerator[Checked] | None = None
        self._open = contextlib.ExitStack()

    @abstractmethod
    def open_inspector(self) -> contextlib.AbstractContextManager[Inspector[Checked]]:
        """It stays open for as long as the servers are in use."""

    @abstractmethod
    def server_version(self, server: Checked) -> str: ...

    @abstractmethod
    def bytes_per_token(self, server: Checked) -> int:
        """Return what a token's states take on their way here, in the spool and in memory."""

    @abstractmethod
    async def prefill(self, server: Checked, ids: NDArray[np.integer]) -> Values:
        """Return a sample's verified states and routes, with `last_hidden` if top-k is stored."""

    def check(self, reporter: Reporter) -> None:
        self._reporter, needs = reporter, self._requirements
        with contextlib.closing(self):
            self._connect(dry_run=needs.settings.dry_run)
        versions = sorted(set(map(self.server_version, self._servers.values())))
        self._environment[needs.api.name.lower()] = ", ".join(versions)
        for url, server in self._servers.items():
            if problem := self._inspector.length_problem(server, needs.max_length or 0):
                reporter.warn(
                    f"The server at {url} would stop the capture at a long sample. {problem} Or "
                    "give --max-length."
                )

    def load(self) -> None:
        settings, vocab_size = self._requirements.settings, self._target.info.vocab_size
        self._num_tokens = min(self.tokenizer.size, vocab_size) if self.tokenizer else vocab_size
        if self._options.store_head and self._head is None:
            self._head = read_head(self._target)
        if self._scorer is not None:
            # Most CPUs multiply 16-bit floats far more slowly.
            dtype = torch.float32 if self._device.type == "cpu" else self._target.dtype
            with self._explaining_out_of_memory():
                self._scoring_head = self.head().for_logits().to(self._device, dtype)
        if settings.generate:
            stop_ids = self.tokenizer.eos_ids if self.tokenizer else ()
            policy = Policy.from_settings(settings)
            self._generator = self._generator_class(policy, stop_ids, self._num_tokens, vocab_size)
        self._connect(dry_run=False)

    def head(self) -> Head:
        assert self._head is not None
        return self._head

    def forward(self, batch: Sequence[Prompt]) -> Iterator[Values | Completion | Reject]:
        return self.stream(batch)

    def stream(self, prompts: Iterable[Prompt]) -> Iterator[Values | Completion | Reject]:
        slot = 1 / (_PENDING_PER_SLOT * self._options.concurrency * len(self._requirements.urls))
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

    def _connect(self, *, dry_run: bool) -> None:
        needs = self._requirements
        self._inspector = inspector = self._open.enter_context(self.open_inspector())
        self._pool = ServerPool(needs.urls, needs.api, inspector, self._options, self._reporter)
        self._pipeline = RequestPipeline()
        self._open.callback(self._pipeline.close, self._pool.close)
        self._servers = self._pipeline.run(self._pool.connect(needs.command(), dry_run=dry_run))

    def _require_known_tokens(self, prompt: Prompt) -> Prompt:
        """An id outside the vocabulary would kill the server."""
        ids = prompt.input_ids
        if not len(ids) or ids.min() < 0 or ids.max() >= self._target.info.vocab_size:
            raise UsageError(f"Sample {prompt.id!r} is empty, or has an id outside the vocabulary.")
        return prompt

    def _buffer_share(self, sample: _ServedSample | Reject) -> float:
        if isinstance(sample, Reject):
            return 0
        size = len(sample.whole) * max(map(self.bytes_per_token, self._servers.values()))
        return size / float(self._options.buffer_mb * 1e6)

    async def _generate(self, prompt: Prompt) -> _ServedSample | Reject:
        assert self._generator is not None
        if not prompt.max_new_tokens:  # A window has kept its answer.
            return _ServedSample(prompt)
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
        work = partial(self.prefill, ids=whole.input_ids)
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
                f"{self._device} has no room to score top-k. Give another --device, or let a "
                "server on it take less of its memory."
            ) from None
