"""A plain PyTorch loop that resumes: `python examples/train_loop.py CACHE CHECKPOINT [STEPS]`."""

import sys
from pathlib import Path

import torch
from tiny_draft import TinyDraft

import speccache

SAVE_EVERY = 5


def main(cache: str, checkpoint: Path, steps: int = 20) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = speccache.Dataset(cache, fields=["aux_hidden", "last_hidden"])
    loader = speccache.Loader(dataset, batch_size=4, group_by_length=True, device=device)
    model = TinyDraft(dataset).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    while step < steps:
        for batch in loader:
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            print(f"epoch {loader.epoch}, step {step}: loss {loss.item():.4f}")
            if step % SAVE_EVERY == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "loader": loader.state_dict(),
                    "step": step,
                }
                torch.save(state, partial := checkpoint.with_suffix(".partial"))
                partial.replace(checkpoint)
            if step == steps:
                break


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
