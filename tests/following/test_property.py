"""Over windows, ranks, epochs and kills, a follower gets the finished cache's batches."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import speccache
from speccache import Dataset, Loader
from tests.following.toy import (
    SHARD,
    Ranks,
    Toy,
    assert_same_batches,
    copied,
    some_prompts,
    wait_for,
)


def train(dataset, options, rank, state, epochs, most_steps):
    """Return each step's batch and the state after it. A killed trainer says no goodbye."""
    loader, steps = Loader(dataset(), rank=rank, **options), []
    if state:
        loader.load_state_dict(state)
    while loader.epoch < epochs:
        with contextlib.closing(iter(loader)) as batches:
            for batch in batches:
                steps.append((copied(batch), loader.state_dict()))
                if len(steps) == most_steps:
                    return steps
    return steps


@pytest.mark.parametrize("seed", range(8))
def test_followers_get_the_batches_of_the_finished_cache(tmp_path, seed):
    draw = random.Random(seed)
    prompts = some_prompts(draw.randint(60, 80), seed)
    rejected = tuple(prompt.id for prompt in draw.sample(prompts, draw.choice([0, 4])))
    codec = ["raw", "lossless", "raw", "int8"][seed % 4]
    whole = Toy(tmp_path / "whole", prompts, rejected, {"codec": codec, "stall_timeout": 60})
    size = sum(shard.bytes for shard in whole.write().shards)
    window = max(6 * SHARD, int(draw.uniform(0.2, 0.7) * size))
    epochs = 1 + seed % 3
    toy = whole.with_window(tmp_path / "window", window, epochs)
    if seed == 7:
        toy.options |= {"window": None, "epochs": None}
    kills = [(0, draw.randint(1, 25)) for _ in range(draw.randint(0, 2))]
    errors = []

    def start():
        world_size = draw.randint(1, 3)
        kill = (draw.randrange(world_size), kills.pop()[1]) if kills else None
        return Ranks(toy, world_size, kill)

    def follow():
        return Dataset(toy.folder, follow=True, follow_timeout=100)

    def is_done(futures):
        nonlocal capture
        if capture.is_over and not (toy.folder / "manifest.json").exists():
            errors.extend(capture.close())
            assert not errors
            capture = start()
        return all(future.done() for future in futures)

    options = draw.choice([{"batch_size": 1}, {"batch_size": 2}, {"max_tokens": 30}])
    options |= {"group_by_length": draw.random() < 0.3, "seed": seed, "threads": 1}
    capture, state = start(), None
    try:
        # Each run of the trainer resumes, on other ranks, from a checkpoint that may be old.
        for most_steps in [*(draw.randint(2, 12) for _ in range(draw.randint(0, 2))), None]:
            options["world_size"] = size = draw.randint(1, 3)
            with ThreadPoolExecutor(size) as pool:
                runs = [
                    pool.submit(train, follow, options, rank, state, epochs, most_steps)
                    for rank in range(size)
                ]
                wait_for(lambda runs=runs: is_done(runs))
            same_order = options | {"shuffle_shards": follow().shuffle_shards}
            for rank, run in enumerate(runs):
                arguments = (same_order, rank, state, epochs, most_steps)
                expected = train(lambda: Dataset(whole.folder), *arguments)
                found = run.result()
                assert_same_batches([batch for batch, _ in found], [b for b, _ in expected])
                assert [after for _, after in found] == [after for _, after in expected]
            state = draw.choice(found[:-1])[1] if found[1:] else state
    finally:
        errors.extend(capture.close())
    assert not errors
    if toy.options["window"]:
        assert speccache.validate(toy.folder).problems == []
        assert not (toy.folder / "manifest.json").exists()
