"""`--model`: a cache together with the head and the sizes of the target that made it."""

import contextlib
from typing import Any, cast

from speccache.capturing.producer import Producer
from speccache.capturing.settings import CaptureSettings
from speccache.entry_points import PRODUCERS, load_plugin
from speccache.errors import PreflightError
from speccache.format.codec import EARLIER_CODECS
from speccache.format.documents import Manifest
from speccache.format.fields import HIDDEN_FIELDS
from speccache.format.target import TargetInfo
from speccache.reading.head import Head
from speccache.reading.identity import joint_identity
from speccache.reading.reader import Reader
from speccache.reporting import Reporter
from speccache.writing.inheritance import inherit_origin

_OF_THE_MODEL = ("config", "weights")


def with_model(reader: Reader, model: str, reporter: Reporter) -> Reader:
    return cast(Reader, _WithModel(reader, model, reporter))


class _WithModel:
    """Takes the head, the target and its config from the model, and all else from the reader."""

    def __init__(self, reader: Reader, model: str, reporter: Reporter) -> None:
        self._inner = reader
        dtype = next((field.dtype for field in self.fields if field.name in HIDDEN_FIELDS), None)
        settings = CaptureSettings.parse(
            {"model": model, "data": "-", "out": "-", "fields": "last", "dtype": dtype}
        )
        producer: Producer = load_plugin(PRODUCERS, settings.engine, "--engine")(settings)
        self._recipe = producer.recipe
        assert self._recipe.target is not None
        if misfit := self._misfit(self._recipe.target):
            raise PreflightError(f"--model {model} did not make {self.name}: {misfit}.")
        reporter.note(f"Reading the head of {model}.")
        with contextlib.closing(producer):
            self._head = producer.read_head().to("cpu")
        self.head = self._head.info
        self.manifest = self._merged_manifest()

    def _misfit(self, target: TargetInfo) -> str | None:
        for field in self.fields:
            if field.name in HIDDEN_FIELDS and field.width != target.hidden_size:
                return f"its states are {target.hidden_size} wide, and the cache's {field.width}"
            for layer in field.layers or ():
                if layer != "final" and layer >= target.num_layers:
                    return f"it has {target.num_layers} layers, and the cache holds layer {layer}"
        manifest = self._inner.manifest
        for name in ("num_layers", "vocab_size") if manifest.target else ():
            ours, cached = getattr(target, name), getattr(manifest.target, name)
            if ours != cached:
                return f"its {name} is {ours}, and the cache's {cached}"
        weights = joint_identity(manifest).get("weights")
        return (
            None if weights in (None, self._recipe.identity.get("weights")) else "other weights did"
        )

    def _merged_manifest(self) -> Manifest:
        manifest, recipe = self._inner.manifest, self._recipe
        stated = {name: recipe.identity[name] for name in _OF_THE_MODEL if name in recipe.identity}
        stated[EARLIER_CODECS] = [*manifest.lossy_codecs()]
        # One plan stands for all of a merged cache's.
        plan = manifest.plans[0].model_copy(
            update={
                "identity": joint_identity(manifest) | stated,
                "origin": {**recipe.origin, **inherit_origin(manifest.plans)},
            }
        )
        return manifest.model_copy(
            update={"target": recipe.target, "head": self.head, "plans": (plan,), "files": ()}
        )

    def read_head(self, *, norm_only: bool = False) -> Head:
        return self._head

    def target_config(self) -> str | None:
        return self._recipe.target_config

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
