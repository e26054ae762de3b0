"""Packed batches under DDP: `torchrun --nproc-per-node 2 examples/train_ddp.py CACHE`."""

import os
import sys

import torch
from tiny_draft import TinyDraft
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import speccache
from speccache.plugin import wait_for_gloo_at_exit

EPOCHS = 3


def main(cache: str) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    wait_for_gloo_at_exit()
    dataset = speccache.Dataset(cache, fields=["aux_hidden", "last_hidden"])
    # It finds its rank, and gives every rank as many steps, so no all-reduce waits for ever.
    loader = speccache.Loader(dataset, max_tokens=512, max_length=512, device=device)
    torch.manual_seed(0)
    model = DistributedDataParallel(TinyDraft(dataset).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    for epoch in range(EPOCHS):
        totals = torch.zeros(3, device=device)
        for batch in loader:
            output = model(**batch)
            output["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            totals[0] += output["loss"].detach() * output["rows"]
            totals[1] += output["rows"]
            totals[2] += len(batch["cu_seqlens"]) - 1
        distributed.all_reduce(totals)
        if distributed.get_rank() == 0:
            loss_sum, rows, samples = totals.tolist()
            print(f"epoch {epoch}: {samples:.0f} samples, loss {loss_sum / rows:.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
