"""A tiny target that a draft can learn in seconds, its cache, and the commands on them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

import speccache
from speccache_draft.algorithms import find_algorithm
from speccache_draft.data import TrainingData
from speccache_draft.settings import TrainSettings, flag
from tests.support.commands import run_json
from tests.support.models import conversations, save_model, save_rows

#: A token that no prompt holds, and that `sharpen` keeps the target from writing.
MASK = 259
TRAINED_ROWS = 48


@dataclass(frozen=True)
class Workspace:
    target: Path
    small: Path
    data: Path
    cache: Path

    def settings(self, algorithm, **more):
        own = {
            "dspark": {"mask_token": MASK, "block_size": 3, "markov_rank": 32, "num_layers": 1},
            "dflash": {"mask_token": MASK, "block_size": 4, "num_layers": 1, "learning_rate": 0.03},
            "eagle3": {"unroll": 3, "draft_vocab_size": 250},
            "external": {"draft_model": self.small},
        }
        common = {"cache": self.cache, "algorithm": algorithm, "learning_rate": 0.01}
        return common | {"device": "cpu", "warmup_steps": 5} | own[algorithm] | more

    def train(self, algorithm, out, code=0, **more):
        return run_json("train", *flags(self.settings(algorithm, out=out, **more)), code=code)

    def evaluate(self, draft, code=0, **more):
        given = {"draft": draft, "data": self.data, "limit": 8, "max_new_tokens": 20} | more
        return run_json("evaluate", "--device", "cpu", *flags(given), code=code)

    def replay(self, draft, cache, code=0, **more):
        return self.evaluate(draft, code, data=None, cache=cache, **more)

    def create(self, algorithm, **more):
        """An untrained draft with no weight left at zero, its objective, and its Dataset."""
        settings = TrainSettings.parse(self.settings(algorithm, out="unused", **more))
        settings = settings.with_defaults()
        torch.manual_seed(0)
        draft = find_algorithm(algorithm).create(settings, TrainingData(settings)).eval()
        for weight in draft.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        dataset = speccache.Dataset(self.cache, layers=draft.target_layers or None)
        return draft, draft.objective(settings, dataset), dataset


def flags(settings):
    """A list repeats its flag."""
    return [
        flag(name) if value is True else f"{flag(name)}={value}"
        for name, given in settings.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None
    ]


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def read_metrics(folder):
    """The entries of a run's JSONL file, without their times."""
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in entry.items() if name != "time"} for entry in entries]


def sharpen(model):
    """Let the last token count for much, and make the next one likely, and no mask or padding."""
    model.get_input_embeddings().weight.mul_(15)
    model.get_output_embeddings().weight.mul_(4)[MASK:] = 0


def make_workspace(folder, model_type="llama", unseen=8, **config):
    rows = conversations(2 * TRAINED_ROWS)
    trained = rows[:TRAINED_ROWS]
    prompts = [row["messages"][0] for row in trained]
    held_out = [row for row in rows if row["messages"][0] not in prompts]
    space = Workspace(
        target=save_model(folder / "target", model_type, torch.float32, edit=sharpen, **config),
        small=save_model(folder / "small", dtype=torch.float32, seed=1, num_hidden_layers=1),
        data=save_rows(folder / "rows.jsonl", trained + held_out[:unseen]),
        cache=folder / "cache",
    )
    speccache.capture(
        model=space.target,
        data=space.data,
        out=space.cache,
        limit=TRAINED_ROWS,
        fields="aux,last,topk",
        layers="-1,0,1,2,3",
        generate=True,
        max_new_tokens=40,
        temperature=0.7,
        device="cpu",
    )
    return space
