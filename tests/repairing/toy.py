"""An engine that needs no transformers, so that a capture takes milliseconds."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import speccache
from speccache import UsageError
from speccache.plugin import Producer, PromptSource, Reject, hidden_fields
from speccache.reading.cache import Cache
from tests.support import caches
from tests.support.caches import flip_bit

SHARDS = [f"shards/{number:06d}.arrow" for number in range(3)]
SAMPLES = dict(zip(SHARDS, [["s0", "s1"], ["s2", "s3"], ["s4"]], strict=True))


@dataclass
class Engine:
    #: On any other, the values differ.
    device: str = "A100"
    asked: list = field(default_factory=list)
    settings: list = field(default_factory=list)
    spoils: str | None = None


ENGINE = Engine()


def _read(path):
    if not Path(path).is_file():
        raise UsageError(f"{path} does not exist.")
    return Path(path).read_text()


def _sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


class ToyProducer(Producer):
    def __init__(self, settings):
        ENGINE.settings.append(settings)
        self.recipe = speccache.Recipe(
            hidden_fields(settings, caches.TARGET, "bfloat16"),
            {"weights": _sha256(_read(settings.model)), "engine_options": settings.engine_options},
            origin={"model": settings.model},
            target=caches.TARGET,
            target_config='{"model_type": "toy"}',
            head_bytes=1000,
            environment={"device": ENGINE.device},
        )

    def head(self):
        return caches.make_head()

    def forward(self, batch):
        for prompt in batch:
            ENGINE.asked.append(prompt.id)
            values = caches.make_values(self.recipe.fields, prompt)
            if ENGINE.device != "A100":
                values["last_hidden"][0, 0] *= 1.01
            yield Reject(id="", reason="spoilt") if prompt.id == ENGINE.spoils else values


class ToySource(PromptSource):
    def __init__(self, settings):
        self._text = _read(settings.data[0])
        self._options = settings.template_options
        self.origin = {"data": settings.data[0]}

    def identify(self, pinned):
        return {"data": _sha256(self._text), "template_options": self._options}

    def read(self, reporter):
        prompts = caches.make_prompts(**json.loads(self._text))
        return iter([*prompts[:3], Reject(id="bad", reason="no answer"), *prompts[3:]])

    def tokenizer_json(self):
        return '{"version": "toy"}'


def capture(folder, name="cache", rows=0, out=None, **settings):
    """Capture five samples, which `rows` seeds, into a cache beside its model and data."""
    (folder / "model").write_text("weights")
    (folder / f"{name}.json").write_text(json.dumps({"lengths": [12] * 5, "seed": rows}))
    places = {"model": folder / "model", "data": folder / f"{name}.json"}
    settings = {"engine": "toy", "layers": [0, 2], "shard_tokens": 24, **places, **settings}
    speccache.capture(out=out or folder / name, **settings)
    return out or folder / name


def damage_state(cache, sample):
    """Flip a bit of a sample's last column, which leaves its tokens and all records whole."""
    with Cache(cache).open_sample(sample) as found:
        flip_bit(cache / found.file.name, found.record.blocks[0][-1][0])
