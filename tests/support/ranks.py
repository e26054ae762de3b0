"""Real gloo ranks that start at once: forks of one process that has done the slow imports."""

import datetime
import gc
import multiprocessing
import os
import signal
import tempfile
import traceback
from pathlib import Path

_SLOW_IMPORTS = [
    "pandas",  # pyarrow imports it on first use.
    "speccache.dataset",
    "speccache_forward.producer",
    "speccache_forward.sharding",
    "speccache_forward.streaming",
    "speccache_prompts",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "torch.distributed.fsdp",
]


def capture_on_ranks(world_size, *, kill=None, setup=None, timeout=300, **settings):
    """Run one capture on gloo ranks. Return for each: "done", "killed", or its error's text.

    `kill` is (rank, n): that rank is killed as it hands over its n-th sample, from 0. Ranks that
    are still there after it get a moment to notice, and are then ended as torchrun would.
    `setup` is called on each rank first.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    ready = context.Barrier(world_size)
    with tempfile.TemporaryDirectory() as scratch:
        common = (world_size, Path(scratch), ready, kill, setup, timeout, settings)
        ranks = [context.Process(target=_rank, args=(n, *common)) for n in range(world_size)]
        try:
            for process in ranks:
                process.start()
            if kill:
                ranks[kill[0]].join(600)
            # Whole-model ranks do not notice a death: they wait for its shards.
            patience = (
                0.2 if kill and settings.get("fsdp", 1) == 1 and ranks[kill[0]].exitcode else 600
            )
            for process in ranks:
                process.join(patience)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        outcomes = [Path(scratch, str(rank)) for rank in range(world_size)]
        return [path.read_text() if path.exists() else "killed" for path in outcomes]


def _rank(rank, world_size, scratch, ready, kill, setup, timeout, settings):
    import torch.distributed as dist

    import speccache

    gc.freeze()  # A collection would copy every page of the parent's imports.
    ready.wait()
    meeting = {
        "init_method": f"file://{scratch}/meet",
        "timeout": datetime.timedelta(seconds=timeout),
    }
    dist.init_process_group("gloo", rank=rank, world_size=world_size, **meeting)
    if kill and kill[0] == rank:
        write, counter = speccache.Writer.write, iter(range(kill[1]))

        def write_or_die(*arguments):
            if next(counter, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            write(*arguments)

        speccache.Writer.write = write_or_die
    if setup:
        setup()
    try:
        speccache.capture(**settings)
        outcome = "done"
    except speccache.SpeccacheError as error:
        outcome = str(error)
    except Exception:
        outcome = traceback.format_exc()
    (scratch / str(rank)).write_text(outcome)
    dist.destroy_process_group()
