"""A Loader in other processes: DataLoader workers, forks and pickles."""

import multiprocessing
import pickle
import threading

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from speccache import Dataset, Loader, UsageError
from speccache.loading import assembly
from tests.support.batches import NUMBERED, epoch_of, flat, numbers_in

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will")


class Wrapped(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return map(numbers_in, self.make())


def through_workers(make, workers):
    return list(
        DataLoader(Wrapped(make), batch_size=None, num_workers=workers, timeout=workers * 60)
    )


def in_fork(work):
    """Return what `work` returns or raises in a forked child."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        torch.set_num_threads(1)
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    process = context.Process(target=child)
    process.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_copy_in_a_worker_is_refused(dataset, workers):
    loader = Loader(dataset)
    with pytest.raises(UsageError, match="num_workers=0"):
        through_workers(lambda: loader, workers)
    assert through_workers(lambda: loader, 0) == epoch_of(Loader(dataset))


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}, {"rank": 0, "world_size": 1}])
def test_workers_that_make_equal_loaders_are_refused(dataset, ranks):
    with pytest.raises(UsageError, match="the same samples"):
        through_workers(lambda: Loader(dataset, **ranks), 2)


def test_workers_that_each_take_a_rank_of_their_own_share_the_epoch(dataset):
    def make():
        return Loader(dataset, rank=torch.utils.data.get_worker_info().id, world_size=2)

    assert sorted(flat(through_workers(make, 2))) == list(range(len(NUMBERED)))


@pytest.mark.parametrize("taken", [0, 1])
def test_a_forked_child_is_refused_its_parents_pass(dataset, taken):
    batches = iter(Loader(dataset, 2))
    seen = [numbers_in(next(batches)) for _ in range(taken)]
    error = in_fork(lambda: epoch_of(batches))
    assert isinstance(error, UsageError) and "forked" in str(error)
    assert seen + epoch_of(batches) == epoch_of(Loader(dataset, 2))


def test_a_child_forked_while_a_thread_holds_a_lock_reads_its_own_pass(dataset, monkeypatch):
    loader = Loader(Dataset(dataset._reader.name), 2, skip_damaged=True)
    expected, padding_value = epoch_of(Loader(dataset, 2)), assembly.padding_value
    inside, forked = threading.Event(), threading.Event()

    def stall_once(name):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return padding_value(name)

    monkeypatch.setattr(assembly, "padding_value", stall_once)
    parent = threading.Thread(target=epoch_of, args=(loader,))
    parent.start()
    try:
        assert inside.wait(60)
        assert in_fork(lambda: epoch_of(loader)) == expected
    finally:
        forked.set()
        parent.join()


@pytest.mark.parametrize("options", [{"skip_damaged": True}, {"layout": "deepspec"}])
def test_a_loader_pickles_during_a_pass(dataset, options):
    loader = Loader(dataset, 4, seed=3, **options)
    loader.set_epoch(2)
    next(batches := iter(loader))
    copy = pickle.loads(pickle.dumps(loader))
    assert copy.state_dict() == loader.state_dict()
    batches.close()
    assert epoch_of(copy) == epoch_of(loader)
