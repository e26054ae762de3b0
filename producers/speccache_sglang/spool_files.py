"""Reads the files of hidden states that the hook writes into a request's folder."""

import asyncio
import re
import time
from pathlib import Path

import torch

from speccache_server import RetryableError
from speccache_sglang.server.speccache_hook import CHUNK_NAME

_LONGEST_PAUSE = 0.2


class NoFilesError(RetryableError):
    """The hook did not even claim the request."""


async def collect(folder: Path, tokens: int, width: int, timeout: float) -> torch.Tensor:
    """Return a request's rows. The hook's writer thread may write them after the reply."""
    deadline, pause = time.monotonic() + timeout, 0.002
    while True:
        names = [path.name for path in folder.iterdir()]
        chunks = sorted(filter(None, map(CHUNK_NAME.fullmatch, names)), key=lambda m: int(m[1]))
        rows, claims = sum(int(m[2]) for m in chunks), sum(n.endswith(".claim") for n in names)
        if not claims:
            raise NoFilesError(f"wrote nothing into {folder.parent.parent}")
        if rows >= tokens or len(chunks) >= claims or time.monotonic() > deadline:
            break
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    if len(chunks) < claims and rows < tokens:
        raise RetryableError(f"did not finish its files in {folder.parent.parent}: is there room?")
    require_shape((rows, {int(match[3]) for match in chunks}), tokens, width)
    return await asyncio.to_thread(_read, folder, chunks, tokens, width)


def require_shape(found: tuple[int, set[int]], tokens: int, width: int) -> None:
    rows, widths = found
    if rows != tokens:
        raise RetryableError(f"gave {rows:,} rows of states for {tokens:,} tokens")
    if widths != {width}:
        raise RetryableError(f"gave rows of {max(widths - {width}):,} values, not {width:,}")


def _read(folder: Path, chunks: list[re.Match[str]], tokens: int, width: int) -> torch.Tensor:
    rows, done = torch.empty(tokens, width, dtype=getattr(torch, chunks[0][4])), 0
    for chunk in chunks:
        if int(chunk[1]) != done or chunk[4] != chunks[0][4]:
            raise RetryableError(f"gave no rows from token {done:,} on that follow the others")
        part = rows[done : done + int(chunk[2])]
        with (folder / chunk[0]).open("rb") as file:
            if file.readinto(part.view(torch.uint8).numpy().data) != part.nbytes or file.read(1):
                raise RetryableError(f"wrote a file of the wrong size into {folder.parent.parent}")
        done += len(part)
    return rows
