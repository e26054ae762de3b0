"""Widening block-scaled FP8 weights whose last block is cut short.

transformers takes a block's size to be the weight's shape over its scales'. DeepSeek and GLM have
weights of 576 rows in blocks of 128, which it refuses, and one of 192 rows gets the wrong scales.
"""

import contextlib
from collections.abc import Callable

import torch
from torch.nn import functional

from speccache_forward import internals
from speccache_forward.target import Target


def widening_whole_blocks(target: Target) -> contextlib.AbstractContextManager[None]:
    block = target.quantisation.get("weight_block_size", (128, 128))
    if not (target.widens and target.quantisation["quant_method"] == "fp8" and block):
        return contextlib.nullcontext()

    def widen_padded(
        widen: Callable[..., torch.Tensor], weight: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        rows, columns = weight.shape[-2:]
        grid = (-(-rows // block[0]), -(-columns // block[1]))
        # Other grids, and FP4, which lies two to a byte, have blocks of their own.
        if weight.dtype != torch.float8_e4m3fn or scales.shape[-2:] != grid:
            return widen(weight, scales)
        padded = functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
        return widen(padded, scales)[..., :rows, :columns].contiguous()

    return internals.wrapping_fp8_widening(widen_padded)
