"""Loaders of the batches that a NeMo-RL policy trains on."""

import functools
from collections.abc import Iterator
from typing import Any

from speccache import Loader
from speccache_peers.trainers.data import DEFAULT_SHARE, Cache, DataOptions, Validation
from speccache_peers.trainers.patching import import_peer


def nemo_rl_loaders(
    cache: Cache, batch_size: int, *, validation: Validation = None, **options: Any
) -> tuple[Loader, Loader | None]:
    """Return loaders of global batches for `policy.train`: for training, and for validation.

    `options` are the Loader's.
    """
    batch_type = import_peer("nemo_rl.distributed.batched_data_dict").BatchedDataDict

    class Batches(Loader):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            return map(batch_type, super().__iter__())

    splits = DataOptions(cache, validation, False).open(None, None, DEFAULT_SHARE)
    # One driver process reads each batch, and the policy divides it evenly among its workers.
    defaults: dict[str, Any] = {"layout": "nemo-rl", "drop_last": True, "rank": 0, "world_size": 1}
    load = functools.partial(Batches, batch_size=batch_size, **defaults | options)
    return splits.loaders(load, options.get("seed", 0))
