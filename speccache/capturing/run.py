"""One capture, from settings to a complete cache."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from speccache.capturing.command_line import command_line
from speccache.capturing.config_file import over_config
from speccache.capturing.producer import Producer
from speccache.capturing.settings import CaptureSettings
from speccache.entry_points import PRODUCERS, PROMPT_SOURCES, load_plugin
from speccache.errors import CaptureError, PreflightError, SpeccacheError, UsageError
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.documents import Manifest
from speccache.format.fields import HIDDEN_FIELDS
from speccache.process_group import wait_for_gloo_at_exit
from speccache.reading import folder
from speccache.reporting import Reporter
from speccache.storage import open_store
from speccache.writing.job import Rewrite
from speccache.writing.preflight import Preflight
from speccache.writing.prompts import Prompt, PromptSource
from speccache.writing.recipe import Recipe
from speccache.writing.shared_hashes import sharing_hashes
from speccache.writing.timing import summarise
from speccache.writing.writer import Writer


class Capture:
    """A producer and a prompt source, as the settings name them. Making one loads no weights."""

    def __init__(
        self,
        settings: CaptureSettings,
        *,
        reporter: Reporter | None = None,
        make_source: Callable[..., PromptSource] | None = None,
        rewrite: Rewrite | None = None,
    ) -> None:
        wait_for_gloo_at_exit()
        self._reporter = reporter or Reporter()
        self._rewrite = rewrite
        #: Where this rank's time went, once it has computed something.
        self._time: dict[str, Any] | None = None
        self._command = command_line(settings)
        settings = settings.with_sampling_defaults()
        make_producer = load_plugin(PRODUCERS, settings.engine, "--engine")
        make_source = make_source or load_plugin(
            PROMPT_SOURCES, settings.prompt_source, "--prompt-source"
        )
        with _sharing_hashes(settings):
            self._producer: Producer = make_producer(settings)
            if pinned := (rewrite.plan.identity if rewrite else _planned_identity(settings.out)):
                self._producer.resume(pinned)
        recipe = self._producer.recipe
        for warning in recipe.warnings:
            self._reporter.warn(warning)
        self.recipe = dataclasses.replace(
            recipe, identity={**recipe.identity, "engine": settings.engine}
        )
        self.server_command = recipe.server_command
        #: The settings with every default that depends on the model filled in.
        self.settings = _resolve(settings, recipe)
        with _sharing_hashes(settings):
            self.source: PromptSource = make_source(self.settings, recipe.target)

    def preview(self) -> Preflight:
        """Make every check that `run` makes first, and write nothing."""
        try:
            self._check_producer()
        except PreflightError as error:
            return dataclasses.replace(self._writer().preview(), refusal=str(error))
        return self._writer().preview()

    def run(self, on_preflight: Callable[[Preflight], None] = lambda preflight: None) -> Manifest:
        if self.settings.dry_run:
            raise UsageError("For a dry run, call Capture(CaptureSettings(...)).preview().")
        return self.write(on_preflight=on_preflight).manifest

    def write(self, **writer_options: Any) -> Writer:
        """Write all that the cache lacks, or only the files that `rewrite` names."""
        # The head and the attachments come from the checkpoint, and need no server.
        if self._rewrite is None or self._rewrite.shards:
            self._check_producer()
        writer = self._writer(**writer_options)
        with _sharing_hashes(self.settings), writer:
            if writer.job_has_work if self._producer.collective else writer.has_work:
                produce(self._producer, writer, self._reporter)
        self._time = summarise(writer._timeline.seconds())
        return writer

    def _check_producer(self) -> None:
        if not open_store(self.settings.out).exists(paths.MANIFEST):
            self._producer.check(self._reporter)

    def _writer(self, **more: Any) -> Writer:
        settings = self.settings
        return Writer(
            settings.out,
            self.source,
            self.recipe,
            codec=settings.codec,
            seed=settings.seed,
            shard_tokens=settings.shard_tokens,
            max_reject_rate=settings.max_reject_rate,
            max_bytes=settings.max_bytes,
            window=settings.window,
            epochs=settings.epochs,
            stall_timeout=settings.stall_timeout,
            reporter=self._reporter,
            rewrite=self._rewrite,
            _settings=settings.model_dump(mode="json"),
            _command=self._command,
            _lockstep=self._producer.collective,
            **more,
        )


def capture(
    *, config: str | Path | None = None, reporter: Reporter | None = None, **settings: Any
) -> Manifest:
    """Run `speccache capture` from Python. The keywords are the keys of its config file."""
    return Capture(over_config(config, settings), reporter=reporter).run()


def produce(producer: Producer, writer: Writer, reporter: Reporter) -> None:
    """Load the producer, and write this rank's missing shards."""
    try:
        reporter.note("Loading the model.")
        producer.tokenizer = writer.plan.tokenizer
        with writer.busy():
            producer.load()
            if writer.needs_head:
                writer.write_head(producer.head())
            producer.check_memory(writer.pending_prompts())
        if producer.looks_ahead:
            _write_stream(producer, writer)
        else:
            for batch in writer.batches(on_idle=producer.idle):
                _write_batch(producer, writer, batch)
        with writer._timeline.pause("ranks") if producer.collective else contextlib.nullcontext():
            producer.finish()
    finally:
        producer.close()


def _planned_identity(out: str) -> Mapping[str, JsonValue]:
    # The Writer reads the plan again, and reports whatever is wrong with the folder.
    with contextlib.suppress(SpeccacheError, OSError):
        return folder.read_plan(open_store(out)).identity
    return {}


def _sharing_hashes(settings: CaptureSettings) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if settings.dry_run else sharing_hashes(settings.out)


def _write(producer: Producer, writer: Writer, prompt: Prompt, values: Any) -> None:
    writer._timeline.useful_share = producer.useful_share()
    if isinstance(values, Reject):
        writer.reject(prompt, values.reason, values.detail)
    else:
        writer.write(prompt, values)


def _write_stream(producer: Producer, writer: Writer) -> None:
    due: deque[Prompt] = deque()
    batches = writer.batches(ahead=True, on_idle=producer.idle)
    needs_stream = True

    def prompts() -> Iterator[Prompt]:
        nonlocal needs_stream
        for batch in batches:
            if not batch:  # Only its end makes a stream give all the answers that are awaited.
                needs_stream = True
                return
            for prompt in batch:
                due.append(prompt)
                yield prompt

    while needs_stream:
        needs_stream = False
        for values in producer.stream(prompts()):
            if not due:
                name = type(producer).__name__
                raise CaptureError(f"{name}.stream gave more results than prompts.")
            _write(producer, writer, due.popleft(), values)


def _write_batch(producer: Producer, writer: Writer, batch: Sequence[Prompt]) -> None:
    count = 0
    for count, values in enumerate(producer.forward(batch), 1):
        if count > len(batch):
            break
        _write(producer, writer, batch[count - 1], values)
    if count != len(batch):
        raise CaptureError(
            f"{type(producer).__name__}.forward gave "
            f"{'too many' if count > len(batch) else 'too few'} "
            f"results for a batch of {len(batch)} prompts. It must give one for each."
        )


def _resolve(settings: CaptureSettings, recipe: Recipe) -> CaptureSettings:
    if recipe.target is None:
        raise UsageError(f"The recipe of --engine {settings.engine} must describe its target.")
    context = recipe.target.context_length
    if context and settings.max_length and settings.max_length > context:
        raise UsageError(
            f"--max-length {settings.max_length} is past the model's context of {context} tokens. "
            f"Give at most {context}."
        )
    made = {field.name: field for field in recipe.fields}
    if "fields" in settings.model_fields_set and (lacking := set(settings.fields) - made.keys()):
        raise UsageError(
            f"--engine {settings.engine} does not give {', '.join(sorted(lacking))}. "
            f"Leave out --fields to get {', '.join(made)}."
        )
    layers = made["aux_hidden"].layers if "aux_hidden" in made else None
    stated = recipe.identity.get("dtype", settings.dtype)
    dtype = next((made[name].dtype for name in HIDDEN_FIELDS if name in made), stated)
    for flag, asked, given in (
        ("layers", settings.layers, layers),
        ("dtype", settings.dtype, dtype),
    ):
        if asked not in (None, given):
            raise UsageError(f"--engine {settings.engine} does not honour --{flag}. Leave it out.")
    return settings.model_copy(
        update={
            "max_length": settings.max_length or context,
            "fields": tuple(made),
            "layers": layers,
            "dtype": dtype,
        }
    )
