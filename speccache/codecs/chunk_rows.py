"""Which rows of a forward belong to which chunk, as index tensors on its device."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class ChunkRows:
    """The chunks lie end to end. Each tensor is made when it is first used, without a wait."""

    def __init__(
        self, lengths: Sequence[int], loss_mask: NDArray[Any], device: torch.device
    ) -> None:
        self.lengths = np.array(lengths, np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        self.loss_mask = loss_mask
        self._device = device

    def __len__(self) -> int:
        return len(self.lengths)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        # A copy from unpinned memory would wait for the forward.
        tensor = tensor.pin_memory() if self._device.type == "cuda" else tensor
        return tensor.to(self._device, non_blocking=True)

    @cached_property
    def chunk_of(self) -> torch.Tensor:
        """[tokens]: each row's chunk."""
        return self.upload(np.repeat(np.arange(len(self)), self.lengths))

    @cached_property
    def padded(self) -> torch.Tensor:
        """[chunks, longest]: each chunk's rows, with its last one repeated as padding."""
        within = np.minimum(np.arange(self.lengths.max()), self.lengths[:, None] - 1)
        return self.upload(self.starts[:, None] + within)
