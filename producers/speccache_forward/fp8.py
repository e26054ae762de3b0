"""Widening block-scaled FP8 weights whose last block is cut short.

transformers takes a block's size to be the weight's shape over its scales'. DeepSeek and GLM have
weights of 576 rows in blocks of 128, which it refuses, and one of 192 rows gets the wrong scales.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from speccache_forward.target import Target


@contextlib.contextmanager
def widening_whole_blocks(target: Target) -> Iterator[None]:
    block = target.quantisation.get("weight_block_size", (128, 128))
    if not (target.widens_fp8 and block):
        yield
        return
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    widen = Fp8Dequantize._dequantize_one

    def widen_padded(self: Any, weight: torch.Tensor, scales: torch.Tensor, **more: Any) -> Any:
        rows, columns = weight.shape[-2:]
        grid = (-(-rows // block[0]), -(-columns // block[1]))
        # Other grids, and FP4, which lies two to a byte, have blocks of their own.
        if weight.dtype != torch.float8_e4m3fn or scales.shape[-2:] != grid:
            return widen(self, weight, scales, **more)
        padded = functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
        return widen(self, padded, scales, **more)[..., :rows, :columns].contiguous()

    with mock.patch.object(Fp8Dequantize, "_dequantize_one", widen_padded):
        yield
