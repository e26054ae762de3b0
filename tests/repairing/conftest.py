import pytest

from speccache import entry_points
from speccache.capturing import run
from tests.repairing import toy
from tests.storage.conftest import remote  # noqa: F401


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    """Let `capture` and `repair` find the toy engine and its data. Return what it has done."""

    def make_source(settings, target):
        if settings.engine == "toy":
            return toy.ToySource(settings)
        return entry_points.load_plugin(entry_points.PROMPT_SOURCES, "conversations", "")(
            settings, target
        )

    def load_plugin(group, name, flag):
        made = {"toy": toy.ToyProducer, "conversations": make_source}
        return made.get(name) or entry_points.load_plugin(group, name, flag)

    monkeypatch.setattr(run, "load_plugin", load_plugin)
    monkeypatch.setattr(toy, "ENGINE", toy.Engine())
    return toy.ENGINE


@pytest.fixture
def cache(tmp_path, engine):
    """Three shards: s0 and s1, s2 with a reject and s3, and s4."""
    toy.capture(tmp_path)
    engine.asked.clear()
    return tmp_path / "cache"
