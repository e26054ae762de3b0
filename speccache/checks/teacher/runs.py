"""Recomputes samples with the target itself, through the in-process producer."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from speccache.capturing.producer import Producer
from speccache.capturing.settings import CaptureSettings
from speccache.checks.gaps import Excerpt
from speccache.checks.samples import Rows, Samples
from speccache.checks.teacher.settings import Teacher
from speccache.entry_points import PRODUCERS, load_plugin
from speccache.errors import OutOfMemoryError, SpeccacheError, UsageError
from speccache.format.description import Reject
from speccache.reading.head import to_arrays
from speccache.reading.head_arrays import Array, HeadArrays
from speccache.reading.identity import joint_identity
from speccache.reporting import Reporter
from speccache.writing.prompts import Completion, Prompt
from speccache.writing.recipe import Recipe

# A capture's errors name its own flags, and end in remedies that only a capture has.
_CAPTURE_REMEDY = re.compile(r",? (and|with) (give )?a new --out| into a new --out")


@dataclass(frozen=True, eq=False)
class Recomputed:
    #: For each excerpt, the teacher's values at its positions.
    rows: list[Rows]
    head: HeadArrays | None


class TeacherRuns:
    def __init__(self, teacher: Teacher, samples: Samples, reporter: Reporter) -> None:
        self.teacher = teacher
        self._samples = samples
        self._reporter = reporter
        origins = (plan.origin for plan in samples.manifest.plans)
        origin = next((found for found in origins if found.get("model") == teacher.model), {})
        # A cache converted from a merge lists each capture's revision. All have the same weights.
        pinned = origin.get("revision", "").partition("; ")[0]
        # A stranger's cache must not choose which code runs.
        self._revision = teacher.revision or (None if teacher.trust_remote_code else pinned or None)
        self.device = teacher.device or ("cuda" if torch.cuda.is_available() else "cpu")
        recipe = self.recipe(fields=["last_hidden"])
        assert recipe.target is not None
        self.target = recipe.target
        cached = joint_identity(samples.manifest)
        #: Other files can hold the same weights, so False proves nothing.
        self.same_weights = "weights" in cached and cached["weights"] == recipe.identity["weights"]
        self.same_config = cached.get("config") in (None, recipe.identity.get("config"))

    def recipe(self, **settings: Any) -> Recipe:
        with self._as_teacher():
            return self._producer(**settings).recipe

    def run(
        self,
        excerpts: Sequence[Excerpt],
        fields: Sequence[str],
        layers: Sequence[int],
        dtype: str,
        most_tokens: int | None = None,
    ) -> Recomputed:
        """Samples run whole unless cut: under some rotary scalings, the length changes all rows."""
        prompts = []
        for excerpt in excerpts:
            read = self._samples.read(excerpt.number, ["input_ids", "loss_mask"], 0, most_tokens)
            prompts.append(Prompt(str(excerpt.number), read["input_ids"], read["loss_mask"]))
        # Widened on a GPU, a model that fitted may no longer do so.
        widened = self.device != "cpu" and dtype == "float32" != self._samples.dtype
        rows: list[Rows] = []
        with self._as_teacher():
            producer = self._producer(
                fields=[*fields, "aux_hidden"] if layers else [*fields],
                layers=layers or None,
                dtype=dtype,
                stream_layers=self.teacher.stream_layers or widened,
            )
            with contextlib.closing(producer):
                producer.load()
                for excerpt, prompt, values in zip(
                    excerpts, prompts, producer.forward(prompts), strict=True
                ):
                    assert not isinstance(values, Completion)
                    if isinstance(values, Reject):
                        raise UsageError(f"--teacher gave no values: {values.reason}.")
                    indices = excerpt.positions[excerpt.positions < len(prompt)]
                    found = {
                        name: _widened(torch.as_tensor(v)[indices]) for name, v in values.items()
                    }
                    aux = found.pop("aux_hidden", None)
                    if aux is not None:
                        found |= {f"aux_hidden.{n}": aux[:, slot] for slot, n in enumerate(layers)}
                    rows.append(found)
                    self._reporter.progress("teacher", len(rows), len(prompts), "samples")
                head = to_arrays(producer.head()) if producer.recipe.head_bytes else None
                producer.finish()
        return Recomputed(rows, head)

    def _producer(self, **more: Any) -> Producer:
        teacher = self.teacher
        settings = CaptureSettings.parse(
            {
                "model": teacher.model,
                "data": "unused",
                "out": "unused",
                "revision": self._revision,
                "device": self.device,
                "trust_remote_code": teacher.trust_remote_code,
                "stream_layers": teacher.stream_layers,
                "engine_options": {"pack": False, **teacher.engine_options},
                **more,
            }
        )
        producer: Producer = load_plugin(PRODUCERS, settings.engine, "The engine")(settings)
        return producer

    @contextlib.contextmanager
    def _as_teacher(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError:
            raise UsageError(f"{self.device} ran out of memory. Give --stream-layers.") from None
        except SpeccacheError as error:
            text = _CAPTURE_REMEDY.sub("", str(error)).replace("--model", "--teacher")
            raise UsageError(text) from None


def _widened(values: torch.Tensor) -> Array:
    if values.dtype != torch.bool:
        values = values.to(torch.float32 if values.is_floating_point() else torch.int64)
    return values.cpu().numpy()
