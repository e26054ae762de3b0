"""Which model `validate` recomputes samples with, and how."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from pydantic import JsonValue

from speccache.errors import UsageError


@dataclass(frozen=True)
class Teacher:
    """The model that a cache is said to be of.

    Attributes:
        model: Its folder, or its name on the hub.
        samples: How many samples to recompute.
        tolerance: The relative error of a state that passes, in place of the measured noise.
        revision: By default the cache's, if that names the same model.
    """

    model: str | os.PathLike[str]
    _: KW_ONLY
    samples: int = 8
    tolerance: float | None = None
    device: str | None = None
    stream_layers: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    engine_options: Mapping[str, JsonValue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise UsageError(f"--teacher-samples is {self.samples}. Give at least 1.")
        if self.tolerance is not None and not 0 < self.tolerance <= 0.5:
            raise UsageError(
                f"--tolerance is {self.tolerance}. Give a fraction up to 0.5, such as 0.1 for 10%."
            )
