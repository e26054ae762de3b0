"""What the adapters share, and the two whose trainers are not on PyPI, against stand-ins."""

import hashlib
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import speccache
from speccache import Dataset, PreflightError, UsageError
from speccache_peers import trainers
from speccache_peers.trainers.data import DataOptions
from speccache_peers.trainers.patching import replaced
from tests.layouts.helpers import TARGET, TOKENIZER, Source, every_field, write_random
from tests.support.caches import WIDTH, make_prompts, make_values
from tests.support.models import save_model

LENGTHS = range(8, 28)


def write_of(folder, identity, origin):
    fields = every_field()
    recipe = speccache.Recipe(fields, identity, origin=origin, target=TARGET)
    with speccache.Writer(folder, Source(make_prompts(LENGTHS), TOKENIZER), recipe) as writer:
        for batch in writer.batches():
            for prompt in batch:
                writer.write(prompt, make_values(fields, prompt))
    return str(folder)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_of(tmp_path_factory.mktemp("cache"), {}, {"model": "org/target"})


def open_for(cache, target, validation=0, check_target=True):
    return DataOptions(None, validation, check_target).open(cache, target, 0)


def test_a_target_is_known_by_its_weights_and_failing_that_by_its_name(tmp_path):
    model = save_model(tmp_path / "model")
    digest = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
    weights = {"weights": {"model.safetensors": digest}}
    cache = write_of(tmp_path / "cache", weights, {"model": str(model)})
    moved = model.rename(tmp_path / "moved")
    assert len(open_for(cache, moved).train) == len(LENGTHS)
    save_model(model, seed=1)
    with pytest.raises(PreflightError, match="weights files differ"):
        open_for(cache, model)
    assert len(open_for(cache, model, check_target=False).train) == len(LENGTHS)
    for folder in (model, moved):
        (folder / "model.safetensors").unlink()
    assert len(open_for(cache, f"{model}/").train) == len(LENGTHS)
    with pytest.raises(PreflightError, match="names differ"):
        open_for(cache, moved)


def test_a_validation_cache_is_checked_too(cache, tmp_path):
    with pytest.raises(PreflightError, match="The cache is of org/other"):
        open_for(cache, "org/target", write_of(tmp_path / "a", {}, {"model": "org/other"}))
    with pytest.warns(UserWarning, match="does not name its target"):
        assert len(open_for(cache, "org/target", write_random(tmp_path / "b", [4])).validation) == 1
    with pytest.raises(UsageError, match="also among the training samples"):
        open_for(cache, "org/target", Dataset(cache).subset([3]))


def test_a_subclass_is_not_bypassed(cache):
    class Noisy(Dataset):
        pass

    with pytest.raises(UsageError, match="would bypass Noisy"):
        DataOptions(Noisy(cache), 0, False).open(None, None, 0)


def test_no_trainer_is_imported_before_a_call():
    peers = {"deepspec", "modelopt", "nemo_automodel", "nemo_rl", "specforge", "speculators"}
    script = "import sys, speccache_peers.trainers; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert {*peers, "transformers"}.isdisjoint(imported.stdout.decode().split())


def test_a_missing_trainer_or_another_version_is_named():
    with pytest.raises(UsageError, match="deepspec cannot be imported"):
        trainers.deepspec_trainer(object)
    with (
        pytest.raises(UsageError, match="peer has no reader"),
        replaced(ModuleType("peer"), reader=1),
    ):
        pass


def stand_in(monkeypatch, name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.fixture
def deepspec(monkeypatch, cache):
    """Has the names of DeepSpec afdfa7c that the adapter uses."""
    pending, logged = {}, {}
    base = stand_in(
        monkeypatch, "deepspec.trainer.base_trainer", CacheDataset=None, validate_train_cache=None
    )
    stand_in(monkeypatch, "deepspec.utils", print_on_global_main=print)
    stand_in(
        monkeypatch,
        "deepspec.utils.metrics",
        _metrics=pending,
        flush=lambda: {name: sum(pending.pop(name)) for name in list(pending)},
    )
    stand_in(
        monkeypatch,
        "deepspec.utils.training_logger",
        _write_scalars=lambda summary, global_step: logged.update({global_step: summary}),
    )

    class Trainer:
        device, global_step = torch.device("cpu"), 7

        def __init__(self, local_rank, args):
            self.model, self.draft_model = torch.nn.Identity(), args.draft
            self.train_dataset = base.CacheDataset(cache_dir=args.data.target_cache_path)
            base.validate_train_cache(train_dataset=self.train_dataset)

        def run_batch(self, batch):
            assert batch["input_ids"].dtype == torch.int64
            pending.setdefault("train/loss", []).append(int(batch["attention_mask"].sum()))
            pending.setdefault("train/draw", []).append(float(torch.rand(())))

        def save_and_eval_checkpoint(self):
            return "folder"

    def make(target="org/target", layers=(1, 8), width=WIDTH):
        args = SimpleNamespace(
            model=SimpleNamespace(target_model_name_or_path=target),
            data=SimpleNamespace(target_cache_path=cache),
            train=SimpleNamespace(local_batch_size=2),
            draft=SimpleNamespace(
                target_layer_ids=layers, config=SimpleNamespace(hidden_size=width)
            ),
        )
        return trainers.deepspec_trainer(Trainer, validation=0.3)(0, args)

    return SimpleNamespace(make=make, pending=pending, logged=logged)


def test_deepspec_validates_without_disturbing_its_training(deepspec, cache):
    train, held_out = Dataset(cache).split(0.3, seed=0)
    trainer = deepspec.make()
    assert trainer.train_dataset.ids == train.ids
    states = trainer.data_collator_cls()([trainer.train_dataset[0]])["target_hidden_states"]
    assert torch.equal(states[0], train[0]["aux_hidden"][:, [0, 2]].flatten(1))
    deepspec.pending["train/loss"], random_state = [5], torch.get_rng_state()
    assert trainer.save_and_eval_checkpoint() == "folder"
    assert deepspec.logged[7]["val/loss"] == held_out.lengths.sum()
    assert deepspec.pending == {"train/loss": [5]}
    assert trainer.model.training and torch.equal(torch.get_rng_state(), random_state)
    torch.rand(())
    trainer.global_step = 8
    trainer.save_and_eval_checkpoint()
    assert deepspec.logged[8] == deepspec.logged[7]


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        ({"target": "org/other"}, "the draft's target is org/other"),
        ({"layers": (1, 7)}, "the cache lacks 7"),
        ({"width": 999}, "999 wide"),
    ],
)
def test_deepspec_keeps_its_three_checks_of_a_cache(deepspec, draft, cause):
    with pytest.raises(PreflightError, match=cause):
        deepspec.make(**draft)


def test_nemo_rl_gets_whole_global_batches_of_its_own_type(monkeypatch, cache):
    class BatchedDataDict(dict):
        pass

    stand_in(monkeypatch, "nemo_rl.distributed.batched_data_dict", BatchedDataDict=BatchedDataDict)
    loaders = trainers.nemo_rl_loaders(cache, 3, validation=0.3, shuffle=False, seed=1)
    for loader, side in zip(loaders, Dataset(cache).split(0.3, seed=0), strict=True):
        batches = list(loader)
        assert {type(batch) for batch in batches} == {BatchedDataDict}
        lengths = torch.stack([batch["input_lengths"] for batch in batches]).flatten()
        assert lengths.tolist() == side.lengths[: len(side) // 3 * 3].tolist()
