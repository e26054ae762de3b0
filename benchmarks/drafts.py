"""Train drafts from caches of SmolLM2, and measure their acceptance on held-out prompts.

    python benchmarks/drafts.py --data FILE --work FOLDER [--only PART...] [--scale 1]

Training takes the data's first rows, and evaluation its last. Results are kept in --work, so a
rerun does only what is missing. With --url, an SGLang server that has loaded WORK/eagle3 is held
against `evaluate`.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import speccache
from speccache.plugin import load_config
from speccache_draft.eagle3 import Eagle3
from speccache_draft.evaluation import evaluate
from speccache_draft.external import External
from speccache_draft.settings import EvaluateSettings, TrainSettings
from speccache_draft.training import train
from speccache_objectives import SparseTVD

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONFIGS = Path(__file__).parents[1] / "examples" / "drafts"
TRAINING_ROWS, HELD_OUT, NEW_TOKENS = 160, "train[-100:]", 64
CODECS, SEEDS, SHORT_STEPS = ("raw", "compact", "compact:2.3%"), (0, 1, 2), 50
PARTS = ("eagle3", "dspark", "external", "codecs", "given")


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data, self.work, self.scale = arguments.data, arguments.work, arguments.scale
        self.prompts = arguments.prompts

    def once(self, name: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.work / f"{name}.json"
        if not path.exists():
            started = time.process_time()
            result = run()
            path.write_text(json.dumps(result | {"cpu_seconds": time.process_time() - started}))
        return dict(json.loads(path.read_text()))

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def capture(self, name: str, **settings: Any) -> Path:
        if not (self.work / name / "manifest.json").exists():
            speccache.capture(data=self.data, out=self.work / name, **settings)
        return self.work / name

    def greedy_answers(self, name: str, **rows: Any) -> Path:
        # The few long prompts are rejected, since they would take most of the time.
        return self.capture(
            name,
            model=TARGET,
            layers="1,14,27",
            generate=True,
            temperature=0,
            max_new_tokens=NEW_TOKENS,
            max_length=176,
            max_reject_rate=1,
            dtype="fp32",
            engine_options={"decode_tokens": 4096},
            **rows,
        )

    def states(self) -> Path:
        return self.greedy_answers("states", limit=self.scaled(TRAINING_ROWS))

    def policy(self) -> Path:
        return self.capture(
            "policy",
            model=LARGER_TARGET,
            limit=self.scaled(96),
            fields="topk",
            generate=True,
            temperature=0.7,
            max_new_tokens=80,
            max_length=176,
            max_reject_rate=1,
            dtype="fp32",
            engine_options={"store_head": False},
        )

    def train(self, name: str, algorithm: str, cache: Path, **more: Any) -> dict[str, Any]:
        values = load_config(CONFIGS / f"smollm2-{algorithm}.yaml", TrainSettings) | more
        steps = values["max_steps"] and self.scaled(values["max_steps"])
        values |= {"max_steps": steps, "decay_steps": steps or None, "save_every": 10**9}

        def run() -> dict[str, Any]:
            shutil.rmtree(self.work / name, ignore_errors=True)  # A part of a run is no timing.
            return train(TrainSettings.parse(values | {"cache": cache, "out": self.work / name}))

        return self.once(name, run)

    def evaluate(self, name: str, prompts: int) -> dict[str, Any]:
        settings = EvaluateSettings(
            draft=self.work / name,
            data=self.data,
            split=HELD_OUT,
            limit=prompts,
            max_new_tokens=NEW_TOKENS,
        )
        return self.once(f"{name}-on-{prompts}", lambda: evaluate(settings))


def report(study: Study, name: str, run: dict[str, Any], prompts: int) -> None:
    result = study.evaluate(name, max(1, prompts))
    positions = " ".join(f"{share:.2f}" for share in result["acceptance_by_position"])
    print(
        f"{name}: {run['step']} steps, {run['cpu_seconds'] / 60:.1f} CPU minutes, "
        f"{run['data_wait_share']:.2%} waiting for data. On {result['prompts']} prompts: "
        f"accepted length {result['accept_length']:.3f}, by position {positions}; "
        f"{result['mismatches']} mismatches, {result['near_ties']} near-ties.",
        flush=True,
    )


def compare_with_start(study: Study, algorithm: str) -> None:
    report(study, algorithm, study.train(algorithm, algorithm, study.states()), study.prompts)
    start = study.train(f"{algorithm}-start", algorithm, study.states(), max_steps=0)
    # A random draft is as bad on a few prompts as on many.
    report(study, f"{algorithm}-start", start, study.prompts // 6)


@torch.no_grad()
def score_rows(folder: Path, dataset: speccache.Dataset, rows: range) -> dict[str, Any]:
    """Each cached row's mean of 1 - TVD, which is far less noisy than sampled tokens."""
    draft, objective = External(str(folder)).eval(), SparseTVD(dataset)
    scores = (draft.loss(speccache.collate([dataset[row]]), objective).score for row in rows)
    return {"acceptance": [score.acceptance.item() for score in scores]}


def compare_external_with_start(study: Study) -> None:
    policy, cache = speccache.Dataset(study.policy()), study.work / "policy-train"
    held_out = range(len(policy) * 85 // 100, len(policy))
    if not (cache / "manifest.json").exists():
        speccache.convert(study.policy(), cache, samples=range(held_out.start))
    runs = {
        "external": study.train("external", "external", cache),
        "external-start": study.train("external-start", "external", cache, max_steps=0),
    }
    after, before = (
        study.once(f"{name}-rows", partial(score_rows, study.work / name, policy, held_out))
        for name in runs
    )
    gains = [new - old for new, old in zip(after["acceptance"], before["acceptance"], strict=True)]
    print(
        f"external: 1 - TVD on {len(gains)} held-out rows went from "
        f"{statistics.mean(before['acceptance']):.3f} to "
        f"{statistics.mean(after['acceptance']):.3f}, and rose on {sum(g > 0 for g in gains)}.",
        flush=True,
    )
    for name, run in runs.items():
        report(study, name, run, study.prompts // 3)  # The larger target is slow.


def train_on_given_answers(study: Study) -> None:
    cache = study.capture("given", model=TARGET, limit=study.scaled(600), layers="1,8,14,21,27")
    run = study.train("eagle3-given", "eagle3", cache, max_steps=250)
    report(study, "eagle3-given", run, study.prompts)


@torch.no_grad()
def replay(folder: Path, answers: Path) -> dict[str, Any]:
    """The accepted length on cached greedy answers, which a draft cannot change.

    It is that of `evaluate` but for each answer's last step, and needs no forward of the target.
    """
    dataset = speccache.Dataset(answers)
    draft = Eagle3.load(str(folder), dataset.head.embedding)
    accepted = []
    for sample in dataset.select(["aux"], draft.target_layers):
        ids, first = sample["input_ids"], int(sample["loss_mask"].nonzero()[0])
        states = draft(ids[None], sample["aux_hidden"][None])[0, first - 1 :]
        drafted, anchor = draft.token_ids()[draft.lm_head(states).argmax(-1)], first
        while anchor < len(ids) - 1:
            wanted = ids[anchor + 1 : anchor + 1 + draft.draft_tokens]
            accepted.append(
                int((drafted[anchor - first, : len(wanted)] == wanted).cumprod(0).sum())
            )
            anchor += accepted[-1] + 1
    return {"accept_length": 1 + statistics.mean(accepted), "prompts": len(dataset)}


def compare_codecs(study: Study) -> None:
    answers = study.greedy_answers("answers", split=HELD_OUT, limit=study.prompts)
    for codec in CODECS:
        name = codec.replace(":", "-").removesuffix("%")
        cache = study.work / f"states-{name}"
        if not (cache / "manifest.json").exists():
            speccache.convert(study.states(), cache, codec=codec)
        runs, results = [], []
        for seed in SEEDS:
            draft = study.work / f"{name}-{seed}"
            runs.append(study.train(draft.name, "eagle3", cache, seed=seed, max_steps=SHORT_STEPS))
            results.append(study.once(f"{draft.name}-replay", partial(replay, draft, answers)))
        lengths = [result["accept_length"] for result in results]
        print(
            f"{codec}: On {results[0]['prompts']} prompts, accepted length by "
            f"seed {' '.join(f'{length:.3f}' for length in lengths)}, mean "
            f"{statistics.mean(lengths):.3f}, deviation {statistics.stdev(lengths):.3f}; "
            f"{statistics.mean(run['data_wait_share'] for run in runs):.2%} waiting for data.",
            flush=True,
        )


def compare_with_server(study: Study, url: str) -> None:
    prompts = max(1, study.prompts // 4)
    own = study.evaluate("eagle3", prompts)
    command = [sys.executable, "-m", "speccache", "benchmark", "--json", "--url", url]
    command += ["--data", study.data, "--split", HELD_OUT, "--limit", str(prompts)]
    command += ["--max-new-tokens", str(NEW_TOKENS)]
    served = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for name, result in (("evaluate", own), ("benchmark", served)):
        positions = " ".join(f"{share:.3f}" for share in result["acceptance_by_position"])
        print(
            f"{name}: accepted length {result['accept_length']:.4f} in {result['verify_steps']} "
            f"steps, by position {positions}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="At least 700 conversations.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1, help="Of the training rows and steps.")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--url")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    study = Study(arguments)
    for part in arguments.only:
        if part == "codecs":
            compare_codecs(study)
        elif part == "external":
            compare_external_with_start(study)
        elif part == "given":
            train_on_given_answers(study)
        else:
            compare_with_start(study, part)
    if arguments.url:
        compare_with_server(study, arguments.url)


if __name__ == "__main__":
    main()
