"""What a window keeps, evicts, captures again and refuses."""

import contextlib
import itertools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import speccache
from speccache import CaptureError, Dataset, IncompleteCacheError, Loader, PreflightError
from speccache.storage import Store
from tests.following import reference
from tests.following.toy import (
    FIELDS,
    SHARD,
    Ranks,
    Toy,
    assert_same_batches,
    copied,
    read_epochs,
    some_prompts,
    wait_for,
    wait_for_pause,
    watching_the_disk,
    window_of,
)
from tests.support.caches import (
    Crash,
    files_of,
    flip_bit,
    make_head,
    make_values,
    reseal,
    same_bits,
)
from tests.support.commands import run, run_json


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("whole"), rejected=("s3", "s20"))
    toy.write()
    return toy


def follow(toy, name=True, batch_size=2, **options):
    return Loader(Dataset(toy.folder, follow=name, **options), batch_size, threads=1)


def expected(whole, loader, epochs=1):
    order = loader.dataset.shuffle_shards
    return read_epochs(Loader(Dataset(whole.folder), 2, shuffle_shards=order), epochs)


def take(loader, steps):
    with contextlib.closing(iter(loader)) as batches:
        return [copied(batch) for batch in itertools.islice(batches, steps)]


@pytest.fixture(scope="module")
def _ended(whole, tmp_path_factory):
    toy = whole.with_window(tmp_path_factory.mktemp("ended"), 6 * SHARD)
    with toy.running():
        read_epochs(follow(toy))
    return toy


@pytest.fixture
def ended(_ended, tmp_path):
    """A capture that has served one epoch."""
    return _ended.with_window(shutil.copytree(_ended.folder, tmp_path / "cache"), 6 * SHARD)


@pytest.mark.parametrize("codec", ["raw", "compact"])
def test_a_window_that_holds_everything_gives_the_ordinary_cache(tmp_path, codec):
    plain = Toy(tmp_path / "plain", options={"codec": codec})
    size = sum(shard.bytes for shard in plain.write().shards)
    toy = plain.with_window(tmp_path / "window", size + 2 * SHARD, 3)
    with toy.running():
        loader = follow(toy)
        assert_same_batches(read_epochs(loader, 4), expected(plain, loader, 4))
    assert files_of(toy.folder) == files_of(plain.folder)
    assert not (toy.folder / "window").exists()
    assert set(toy.computed.values()) == {1}
    assert Dataset(toy.folder, follow=True).shuffle_shards == loader.dataset.shuffle_shards
    toy.write()
    assert set(toy.computed.values()) == {1}


def test_a_larger_window_completes_the_cache(whole, ended):
    ended.with_window(ended.folder, 10**9).write()
    assert files_of(ended.folder) == files_of(whole.folder)


def test_with_half_of_the_data_a_later_epoch_recomputes_at_most_65_percent(tmp_path):
    plain = Toy(tmp_path / "plain", some_prompts(200))
    size = sum(shard.bytes for shard in plain.write().shards)
    toy = plain.with_window(tmp_path / "window", size // 2, 3)
    promised = toy.writer().preview().window["recomputed_share"]
    with watching_the_disk(toy.folder, size // 2) as peaks, toy.running():
        loader = follow(toy)
        assert_same_batches(read_epochs(loader, 3), expected(plain, loader, 3))
    assert 0.45 * size < max(peaks) <= size // 2
    tokens = sum(len(prompt) * toy.computed[prompt.id] for prompt in toy.prompts)
    share = (tokens / sum(map(len, toy.prompts)) - 1) / 2
    assert 0.5 <= share <= promised + 0.01 <= 0.66
    assert share <= 0.65


def test_a_small_window_is_refused_with_the_least_that_works(whole, tmp_path):
    with pytest.raises(PreflightError, match="too small") as refusal:
        whole.with_window(tmp_path / "cache", SHARD).write()
    assert not (tmp_path / "cache").exists()
    least = int(re.search(r"--window ([0-9]+)", str(refusal.value))[1])
    assert whole.with_window(tmp_path / "cache", least - 1).writer().preview().refusal
    toy = whole.with_window(tmp_path / "cache", least, 2)
    with watching_the_disk(toy.folder, least), toy.running():
        loader = follow(toy)
        assert_same_batches(read_epochs(loader, 2), expected(whole, loader, 2))


def test_a_step_that_cannot_fit_is_named_with_a_window_that_works(whole, tmp_path):
    toy = whole.with_window(tmp_path, 3 * SHARD)
    with toy.running() as capture:
        with pytest.raises(IncompleteCacheError, match="takes more shards") as refusal:
            list(follow(toy, batch_size=16, follow_timeout=4))
        capture.cancel()
    window = int(re.search(r"--window ([0-9]+)", str(refusal.value))[1])
    with whole.with_window(tmp_path, window).running():
        assert sum(len(b["input_ids"]) for b in follow(toy, batch_size=16)) == len(toy.prompts) - 2


def test_only_a_capture_that_began_with_a_window_has_one(whole, ended, tmp_path):
    before = files_of(ended.folder)
    with pytest.raises(PreflightError, match="Give --window again"):
        Toy(ended.folder).write()
    with pytest.raises(speccache.UsageError, match="needs no repair"):
        speccache.repair(ended.folder)
    with pytest.raises(speccache.UsageError, match="needs no repair"):
        speccache.salvage(ended.folder, tmp_path / "salvaged")
    with pytest.raises(IncompleteCacheError, match="follow=True"):
        Dataset(ended.folder)
    assert files_of(ended.folder) == before

    plain, counter = Toy(tmp_path / "plain"), iter(range(30))
    with pytest.raises(StopIteration):
        plain.write(lambda: next(counter))
    before = files_of(plain.folder)
    with pytest.raises(PreflightError, match="began without --window"):
        plain.with_window(plain.folder, 4 * SHARD).write()
    assert files_of(plain.folder) == before


def test_a_dead_trainer_keeps_its_place_until_it_is_let_go(whole, tmp_path):
    toy = whole.with_window(tmp_path, 8 * SHARD)
    with toy.running():
        wait_for_pause(tmp_path)
        assert "waits for a trainer" in run("inspect", tmp_path).stdout
        take(follow(toy, "dead"), 1)
        alive, seen = follow(toy, "alive"), []
        seen += take(alive, 6)
        alive.load_state_dict(alive.state_dict())
        wait_for(lambda: window_of(tmp_path)["capture"]["waits_for"] == ["dead"])
        assert set(toy.computed.values()) == {1}
        window = run_json("inspect", tmp_path)["window"]
        passed = {trainer["name"]: trainer["shards_passed"] for trainer in window["trainers"]}
        assert passed["alive"] > passed["dead"]
        order = reference.shard_order(len(Dataset(whole.folder).manifest.shards), 0)
        assert set(order[passed["dead"] : window["shards_captured"]]) <= {*window["shards_on_disk"]}
        command = re.search(r"`speccache (unfollow .*)`", window["capture"]["message"])[1]
        assert "Give one of alive, dead" in run(*command.split()[:-1], "x", code=2).output
        run(*command.split())
        seen += read_epochs(alive)
    assert_same_batches(seen, expected(whole, alive))
    assert set(toy.computed.values()) == {1}


def test_a_trainer_that_stops_early_ends_the_capture(whole, tmp_path):
    toy = whole.with_window(tmp_path, 4 * SHARD, 5)
    with toy.running():
        take(loader := follow(toy), 2)
        loader.unfollow()
    assert window_of(tmp_path)["capture"]["state"] == "ended"
    assert len(toy.computed) < len(toy.prompts) / 2


def test_a_late_trainer_makes_the_window_go_back_and_both_get_their_batches(whole, tmp_path):
    toy = whole.with_window(tmp_path, 5 * SHARD)
    with watching_the_disk(tmp_path, 5 * SHARD), toy.running(), ThreadPoolExecutor(1) as pool:
        first, second = follow(toy, "first"), follow(toy, "second")
        batches = iter(first)
        early = [copied(batch) for batch in itertools.islice(batches, 10)]
        wait_for_pause(tmp_path)
        late = iter(second)
        seen = [copied(next(late))]
        rest = pool.submit(lambda: [copied(batch) for batch in batches])
        seen += [copied(batch) for batch in late]
        assert_same_batches(early + rest.result(), expected(whole, first))
    assert_same_batches(seen, expected(whole, second))


def test_a_look_at_one_batch_does_not_hold_the_window_back(whole, tmp_path):
    toy = whole.with_window(tmp_path, 5 * SHARD)
    with toy.running():
        loader, found = follow(toy), []
        left_behind = iter(loader)
        next(left_behind)
        for batch in loader:
            found.append(copied(batch))
            if len(found) == 10:
                next(iter(follow(toy)))
        left_behind.close()
    assert_same_batches(found, expected(whole, loader))
    assert [trainer["state"] for trainer in window_of(tmp_path)["trainers"]] == ["done"]


def test_a_trainer_says_for_which_other_it_waits(whole, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("speccache.loading.follower.LONG_PAUSE_SECONDS", 0)
    toy = whole.with_window(tmp_path, 4 * SHARD)
    with toy.running(), ThreadPoolExecutor(1) as pool:
        take(follow(toy, "dead"), 1)
        reading = pool.submit(read_epochs, follow(toy, "alive", follow_timeout=2))
        wait_for(lambda: any("--trainer dead" in record.message for record in caplog.records))
        speccache.unfollow(tmp_path, "dead")
        reading.result()


def test_a_rerun_keeps_to_a_smaller_window_and_a_refused_one_changes_nothing(ended):
    window = window_of(ended.folder)["bytes_on_disk"] - 1
    with ended.with_window(ended.folder, window).running():
        assert wait_for_pause(ended.folder)["bytes_on_disk"] <= window
        with pytest.raises(PreflightError, match="too small"):
            ended.with_window(ended.folder, 1000).write()
        assert window_of(ended.folder)["capture"]["state"] == "paused"
        speccache.unfollow(ended.folder, "trainer")


def test_a_state_that_is_replaced_during_its_read_is_read_again(ended, monkeypatch):
    expected_size, read, reads = follow(ended).dataset.shuffle_shards, Store.read, itertools.count()

    def torn(store, path, *limit):
        data = read(store, path, *limit)
        return data[:-9] if path.endswith("state.json") and next(reads) % 3 else data

    monkeypatch.setattr(Store, "read", torn)
    assert (
        [follow(ended).dataset.shuffle_shards for _ in range(3)] == [expected_size] * 3 != [64] * 3
    )


def test_a_takeover_also_stops_ranks_that_never_had_a_shard(ended):
    first = Ranks(ended, 2)
    try:
        state = ended.folder / "runs/window/state.json"
        wait_for(lambda: len(json.loads(state.read_text())["tasks"]) == 2)
        with ended.running():
            wait_for(lambda: all(process.exitcode for process in first.processes))
            wait_for_pause(ended.folder)
            speccache.unfollow(ended.folder, "trainer")
    finally:
        errors = first.close()
    assert ["goes on in place of this one" in error for error in errors] == [True, True]


def test_a_rerun_that_dies_before_any_trainer_comes_is_resumed_and_waits_for_one(whole, ended):
    def crash():
        raise Crash

    for shard in list((ended.folder / "shards").iterdir()):  # Or the window may be full already.
        shard.unlink()
    with pytest.raises(Crash):
        ended.write(crash)
    assert json.loads((ended.folder / "runs/window/state.json").read_text())["state"] == "capturing"
    with ended.running():
        wait_for_pause(ended.folder)
        loader = follow(ended)
        assert_same_batches(read_epochs(loader), expected(whole, loader))


def test_a_trainer_says_that_the_capture_has_ended(whole, ended):
    loader = follow(ended, follow_timeout=0.1)
    with pytest.raises(IncompleteCacheError, match=r"has ended\. Run its command again"):
        list(loader)
    loader.set_epoch(1)
    with pytest.raises(IncompleteCacheError, match=r"has --epochs 1.* --epochs 2"):
        list(loader)
    with ended.with_window(ended.folder, 6 * SHARD, 2).running():
        wait_for(lambda: window_of(ended.folder)["epochs"] == 2)
        loader = follow(ended)
        assert_same_batches(read_epochs(loader, 2), expected(whole, loader, 2))


def test_a_second_capture_takes_over_and_the_first_stops(whole, tmp_path):
    first, second = (whole.with_window(tmp_path, 6 * SHARD, stall_timeout=4) for _ in range(2))
    with watching_the_disk(tmp_path, 6 * SHARD), contextlib.ExitStack() as stack:
        with pytest.raises(CaptureError, match="goes on in place of this one"), first.running():
            wait_for_pause(tmp_path)
            stack.enter_context(second.running())
        loader = follow(second)
        assert_same_batches(read_epochs(loader), expected(whole, loader))


def scaled(factor, only=None):
    def values(fields, prompt):
        own = factor if only in (None, prompt.id) else 1
        return {name: value * own for name, value in make_values(fields, prompt).items()}

    return values


def test_other_bits_in_a_recapture_are_recorded(ended, caplog):
    ended.values = scaled(1.02)
    with ended.running():
        read_epochs(follow(ended))
    assert sum("does not repeat its bits" in record.message for record in caplog.records) == 1
    window = window_of(ended.folder)
    assert window["recaptures_that_differ"] >= 10
    assert window["largest_difference"] == pytest.approx(0.02, abs=0.006)
    assert speccache.validate(ended.folder).valid
    shutil.rmtree(ended.folder / "runs/window/differences")
    assert "with no record" in str(speccache.validate(ended.folder).problems[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": scaled(-1)}, "differs by 200%"),
        ({"values": scaled(2, only="s47")}, "of sample 's47' differs by 50%"),
        ({"rejected": tuple(f"s{n}" for n in range(0, 60, 3))}, "this time a sample was rejected"),
    ],
)
def test_a_recapture_of_other_values_or_samples_is_not_published(ended, change, message):
    for shard in ended.folder.glob("shards/*"):
        shard.unlink()
    with pytest.raises(CaptureError, match=message):
        replace(ended, **change).with_window(ended.folder, 10**9).write()
    assert speccache.validate(ended.folder).problems == []


def test_a_reject_stays_one_and_counts_once(whole, tmp_path):
    toy = whole.with_window(tmp_path, 3 * SHARD, 3, max_reject_rate=0.04)
    with toy.running():
        loader = follow(toy)
        found = read_epochs(loader)
        toy.rejected = toy.rejected[:1]
        found += read_epochs(loader, 2)
    assert_same_batches(found, expected(whole, loader, 3))
    assert toy.computed["s20"] > 1


def test_generated_answers_are_kept(tmp_path):
    prompts = [replace(prompt, max_new_tokens=9) for prompt in some_prompts(40)]
    toy = Toy(tmp_path, prompts, rejected=("s5",)).with_window(tmp_path, 5 * SHARD, 2)
    with toy.running():
        loader = Loader(Dataset(tmp_path, follow=True), max_tokens=40)
        epochs = [read_epochs(loader) for _ in range(2)]
    assert max(toy.computed.values()) == 2

    def samples(batches):
        cuts = [(b, slice(*ends)) for b in batches for ends in itertools.pairwise(b["cu_seqlens"])]
        return {tuple(b["input_ids"][0, cut].tolist()): b["last_hidden"][0, cut] for b, cut in cuts}

    first, second = map(samples, epochs)
    assert first.keys() == second.keys() and len(first) == 39
    assert all(same_bits(first[tokens], second[tokens]) for tokens in first)
    toy.with_window(tmp_path, 10**9).write()
    finished = Dataset(tmp_path)
    assert finished.attributes(0) == {"finish_reason": "stop"}
    order = loader.dataset.shuffle_shards
    assert_same_batches(
        epochs[0], read_epochs(Loader(finished, max_tokens=40, shuffle_shards=order))
    )


def test_a_shard_never_outgrows_its_room(tmp_path):
    toy = Toy(tmp_path).with_window(tmp_path, 3 * SHARD)
    with pytest.raises(CaptureError, match="more than the room"), toy.writer() as writer:
        writer.write_head(make_head(width=128))
        for prompt in itertools.chain.from_iterable(writer.batches()):
            writer.write(prompt, make_values(FIELDS, prompt), {"note": "x" * 3 * SHARD})
    assert not list(tmp_path.glob("shards/*"))


def test_validate_checks_what_is_there_and_its_remedy_works(whole, ended):
    assert "All that is in the window" in run("validate", ended.folder).stdout
    shard = next(ended.folder.glob("shards/*"))
    summary = next(p for p in ended.folder.glob("window/*") if p.stem != shard.stem)
    prompts = next(ended.folder.glob("prepared/*.prompts"))
    damaged = [shard, summary, prompts, next(ended.folder.glob("prepared/*.index.arrow"))]
    for path in damaged:
        flip_bit(path, 2000 if path == shard else 100)
    report = run_json("validate", ended.folder, code=1)
    assert {problem["file"] for problem in report["problems"]} == {
        str(path.relative_to(ended.folder)) for path in damaged
    }
    assert "Delete each damaged shard" in report["remedy"]
    for path in [*damaged, ended.folder / "plan.json"]:
        path.unlink()
    with pytest.raises(PreflightError, match="Give --window again"):
        Toy(ended.folder).write()
    with ended.running():
        wait_for((ended.folder / "plan.json").exists)
        loader = follow(ended)
        assert_same_batches(read_epochs(loader), expected(whole, loader))
    assert speccache.validate(ended.folder).valid


def test_validate_holds_a_shard_against_its_first_tokens(ended):
    number = window_of(ended.folder)["shards_on_disk"][0]
    reseal(ended.folder / f"window/{number:06d}.json", lambda m: m["samples"][0].update(id="other"))
    assert "other samples or tokens" in str(speccache.validate(ended.folder).problems[0])
