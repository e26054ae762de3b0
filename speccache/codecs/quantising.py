"""A lossy codec's first stage, in torch on the producer's device, for all chunks of a forward."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from speccache.codecs import compact_quantising, int8_quantising
from speccache.codecs.chunk_rows import ChunkRows
from speccache.codecs.stages import Quantised
from speccache.format.codec import Codec
from speccache.format.fields import Column

#: Takes the hidden columns and their states, [columns, tokens, width], which it must not change.
#: Returns what is to cross the bus. That includes "fits", a bool for each chunk, which is false
#: if lists of a fixed size could not hold the chunk. It never waits for the device. A chunk's
#: bytes must not depend on the other chunks, which may hold NaN.
Stage = Callable[[Codec, Sequence[Column], torch.Tensor, ChunkRows], dict[str, torch.Tensor]]

_STAGES: dict[str, Stage] = {
    "int8": int8_quantising.quantise,
    "compact": compact_quantising.quantise,
}


def has_device_stage(codec: Codec) -> bool:
    return codec.name in _STAGES and codec.version > 1


class QuantisedForward:
    """Queues the work on the current stream, and does not wait for it.

    Args:
        columns: The hidden columns, in the shard's order.
        states: [columns, tokens, width] in the stored dtype, with the chunks end to end. It must
            stay unchanged until `split`.
        lengths: Each chunk's tokens.
        loss_mask: The chunks' masks, end to end, on the host.
    """

    def __init__(
        self,
        codec: Codec,
        columns: Sequence[Column],
        states: torch.Tensor,
        lengths: Sequence[int],
        loss_mask: NDArray[Any],
    ) -> None:
        self._states, self._lengths = states, lengths
        rows = ChunkRows(lengths, loss_mask, states.device)
        #: To be copied to the host. Their shapes follow from the arguments' shapes alone.
        self.tensors = _STAGES[codec.name](codec, columns, states, rows)

    def split(self, arrays: Mapping[str, NDArray[Any]]) -> list[Quantised]:
        """Given the host's copy of `tensors`, return each chunk for `ChunkEncoder.encode`.

        The rare chunk that did not fit is fetched here, so the device's memory is then free to go.
        """
        ends = itertools.pairwise(itertools.accumulate(self._lengths, initial=0))
        chunks = []
        for number, rows in enumerate(itertools.starmap(slice, ends)):
            fits = arrays["fits"][number]
            states = None if fits else self._fetch(rows)
            chunks.append(Quantised(arrays, number, rows, states))
        return chunks

    def _fetch(self, rows: slice) -> NDArray[Any]:
        # A column's rows are contiguous, so the device needs no memory to gather them.
        columns = [column[rows].cpu() for column in self._states]
        return torch.stack(columns).view(torch.uint8).numpy()
