"""`speculators train` on a cache. Its trainer needs an accelerator, so it is pointed at the CPU."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from speccache import PreflightError, UsageError
from speccache_peers.trainers import train_speculators
from tests.peers.runs import SHARE, Preempted, assert_learns, most_frequent, sides

pytestmark = pytest.mark.peers


@pytest.fixture
def run(model, float32_cache, monkeypatch, tmp_path):
    from speculators.train import checkpointer, trainer

    monkeypatch.setattr(trainer, "get_local_rank", lambda: "cpu")
    monkeypatch.setattr(checkpointer, "get_current_device", lambda: "cpu")
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    own_init = trainer.Trainer.__init__

    def run(folder, flags, stop_at=None, target=model, **options):
        seen = SimpleNamespace(train=[], validation=[], losses=[])

        def record(draft, _, batch, output):
            if draft.training and len(seen.train) == stop_at:
                raise Preempted
            documents = batch["document_ids"]
            rows = [batch["input_ids"][documents == n] for n in range(documents.max() + 1)]
            (seen.train if draft.training else seen.validation).append([r.tolist() for r in rows])
            seen.losses += [output[1].item()] if draft.training else []

        def watch(self, draft, *rest):
            draft.register_forward_hook(record, with_kwargs=True)
            own_init(self, draft, *rest)

        command = f"""speculators --verifier-name-or-path {target} --data-path {float32_cache}
            --save-path {tmp_path / folder} --log-dir {tmp_path} --target-layer-ids 2 4 5
            --total-seq-len 128 --train-data-ratio {1 - SHARE} --hidden-states-dtype float32
            --draft-attn-impl eager --loss-implementation eager --num-layers 1 --optimizer adamw
            --lr 0.01 --scheduler-type none {flags}"""
        monkeypatch.setattr(sys, "argv", command.split())
        monkeypatch.setattr(trainer.Trainer, "__init__", watch)
        try:
            train_speculators(**options)
        except Preempted:
            assert stop_at is not None
        return seen

    return run


def samples(steps):
    return sorted(tuple(row) for step in steps for row in step)


def test_save_best_keeps_weights_that_load(run, float32_cache, tmp_path):
    from speculators import SpeculatorModel

    epochs = 6
    flags = f"--speculator-type eagle3 --ttt-steps 2 --draft-vocab-size 64 --epochs {epochs}"
    seen = run("out", f"{flags} --save-best")
    # EAGLE-3's rows start at the second token.
    train, held_out = ([row[1:] for row in side] for side in sides(float32_cache))
    assert samples(seen.train) == sorted(train * epochs)
    assert samples(seen.validation) == sorted(held_out * epochs)
    assert_learns(seen.losses, len(seen.losses) // epochs)
    best = tmp_path / "out" / "checkpoint_best"
    draft, saved = SpeculatorModel.from_pretrained(str(best)), load_file(best / "model.safetensors")
    assert torch.equal(draft.fc.weight.to(saved["fc.weight"].dtype), saved["fc.weight"])
    assert (draft.d2t + torch.arange(64)).tolist() == most_frequent(float32_cache, 64)
    remaining = epochs - int(best.resolve().name)
    rest = run("out", f"{flags} --save-best --epochs {epochs + 1}")
    assert samples(rest.train) == sorted(train * remaining)


def test_a_resume_within_an_epoch_takes_the_remaining_batches(run, tmp_path):
    flags = "--speculator-type dflash --block-size 4 --max-anchors 8 --mask-token-id 271"
    flags += " --epochs 2 --checkpoint-freq 0.4"
    whole = run("whole", flags).train
    stop_at = len(whole) - 1
    run("parts", flags, stop_at=stop_at)
    state = json.loads((tmp_path / "parts" / "1" / "training_state.json").read_text())
    assert 0 < state["local_step"] < state["global_step"] <= stop_at
    assert run("parts", flags).train == whole[state["global_step"] :]


def test_runs_that_would_be_wasted_are_refused(run, other_model):
    with pytest.raises(UsageError, match="would save none"):
        run("out", "--speculator-type eagle3 --save-best", validation=0)
    with pytest.raises(PreflightError, match="weights files differ"):
        run("out", "--speculator-type eagle3", target=other_model)
