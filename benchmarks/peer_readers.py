"""Runs a peer's own dataset and collator on a copy of a cache in that peer's format.

benchmarks/loading.py runs this in the Python that has the peers. It prints one JSON object when the
copy is written. Then it reads an epoch for each input line, `BATCH_SIZE WORKERS`, and answers.
"""

import argparse
import json
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import speccache

#: Takes a batch size and DataLoader's other options.
MakeLoader = Callable[..., Any]


def deepspec(cache: speccache.Dataset, folder: Path) -> MakeLoader:
    from deepspec.data import CacheCollator, CacheDataset

    with (
        (folder / "shard-00000.bin").open("wb") as shard,
        (folder / "samples.idx").open("wb") as idx,
    ):
        for number, sample in enumerate(cache):
            ids, mask, offsets = sample["input_ids"].int(), sample["loss_mask"], []
            for part in (
                ids,
                torch.ones_like(mask),
                mask,
                sample["aux_hidden"],
                sample["last_hidden"],
            ):
                offsets.append(shard.tell())
                shard.write(part.view(torch.uint8).numpy())
            idx.write(struct.pack("<QII5Q", number, 0, len(ids), *offsets))
    manifest = {
        "version": 2,
        "num_samples": len(cache),
        "num_shards": 1,
        "shards": [{"shard_id": 0, "file_name": "shard-00000.bin"}],
        "target_layer_ids": cache.layers,
        "hidden_size": _width(cache),
        "hidden_dtype": "bfloat16",
        "token_dtype": "int32",
        "mask_dtype": "uint8",
        "index_record_size": 56,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return _shuffled(CacheDataset(str(folder)), CacheCollator())


def automodel(cache: speccache.Dataset, folder: Path) -> MakeLoader:
    from nemo_automodel.components.datasets.llm import dspark_cache

    # Its format pads every sample to one length.
    length, rows = int(cache.lengths.max()), 8
    for number, first in enumerate(range(0, len(cache), rows)):
        samples = [cache[n] for n in range(first, min(first + rows, len(cache)))]
        longest = {name: t.new_zeros(length, *t.shape[1:]) for name, t in samples[0].items()}
        batch = {name: t[1:] for name, t in speccache.collate([longest, *samples]).items()}
        shard = {
            "input_ids": batch["input_ids"],
            "loss_mask": batch["loss_mask"].long(),
            "target_hidden_states": batch["aux_hidden"].flatten(2),
            "target_last_hidden_states": batch["last_hidden"],
        }
        dspark_cache.write_shard(str(folder), number, shard)
    dspark_cache.write_manifest(str(folder), {"num_samples": len(cache), "shard_size": rows})
    theirs = dspark_cache.build_cached_dspark_dataloader(
        cache_dir=str(folder), batch_size=1, shuffle=True
    )
    return _shuffled(theirs.dataset, theirs.collate_fn)


def specforge(cache: speccache.Dataset, folder: Path) -> MakeLoader:
    from specforge.data.preprocessing import build_offline_eagle3_dataset
    from specforge.data.utils import DataCollatorWithPadding

    for number, sample in enumerate(cache):
        features = {
            "input_ids": sample["input_ids"],
            "loss_mask": sample["loss_mask"].long(),
            "aux_hidden_state": sample["aux_hidden"].flatten(1)[None],
            "hidden_state": sample["last_hidden"][None],
        }
        torch.save({k: t.clone() for k, t in features.items()}, folder / f"data_{number}.ckpt")
    dataset = build_offline_eagle3_dataset(str(folder), max_len=int(cache.lengths.max()))
    return _shuffled(dataset, DataCollatorWithPadding())


def speculators(cache: speccache.Dataset, folder: Path) -> MakeLoader:
    import datasets
    from speculators.train.data import ArrowDataset, CollateFn

    (folder / "hidden_states").mkdir()
    rows = []
    for number, sample in enumerate(cache):
        ids, mask = sample["input_ids"], sample["loss_mask"].long()
        rows.append({"input_ids": ids.tolist(), "loss_mask": mask.tolist(), "seq_len": len(ids)})
        states = torch.cat([sample["aux_hidden"], sample["last_hidden"][:, None]], 1)
        path = folder / f"hidden_states/hs_{number}.safetensors"
        save_file({"token_ids": ids, "hidden_states": states}, path)
    datasets.Dataset.from_list(rows).with_format("torch").save_to_disk(folder)

    def collate(samples: list[dict[str, torch.Tensor]]) -> Any:
        # Its row has a fixed length. This one is just long enough, so it needs no padding.
        length = sum(len(sample["input_ids"]) for sample in samples)
        return CollateFn(length, _width(cache), len(cache.layers))(samples)

    return _shuffled(ArrowDataset(int(cache.lengths.max()), folder, on_missing="raise"), collate)


def litdata(cache: speccache.Dataset, folder: Path) -> MakeLoader:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache

    writer = Cache(str(folder), chunk_bytes="64MB")
    for number, sample in enumerate(cache):
        bits = {k: t.view(torch.int16) if t.is_floating_point() else t for k, t in sample.items()}
        writer[number] = bits
    writer.done()
    writer.merge()
    return lambda batch_size, **options: StreamingDataLoader(
        StreamingDataset(str(folder), shuffle=True),
        batch_size=batch_size,
        collate_fn=speccache.collate,
        **options,
    )


PEERS = {peer.__name__: peer for peer in (deepspec, automodel, specforge, speculators, litdata)}


def _width(cache: speccache.Dataset) -> int:
    return int(cache[0]["last_hidden"].shape[1])


def _shuffled(dataset: Any, collate: Any) -> MakeLoader:
    return lambda batch_size, **options: DataLoader(
        dataset, batch_size, shuffle=True, collate_fn=collate, **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("cache")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkout", help="Import the peer from this folder.")
    options = parser.parse_args()
    # A peer's own messages must not pass for answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.path += [options.checkout] if options.checkout else []
    cache = speccache.Dataset(options.cache)
    try:
        make_loader = PEERS[options.peer](cache, options.folder)
    except ImportError as error:
        print(json.dumps({"absent": str(error)}), file=answers)
        return
    os.sync()
    print("{}", file=answers)
    asked = loader = None
    for line in sys.stdin:
        batch_size, workers = map(int, line.split())
        if line != asked:
            loader = make_loader(batch_size, num_workers=workers, persistent_workers=workers > 0)
            asked = line
        if sum(1 for _ in loader) < len(cache) // batch_size:
            raise RuntimeError("The loader left samples out.")
        print("{}", file=answers)


if __name__ == "__main__":
    main()
