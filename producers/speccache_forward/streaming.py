"""Running a block of samples through one decoder layer at a time.

Each sample runs the model's own forward, as a coroutine that pauses in front of every layer. So
whatever an architecture passes from layer to layer is kept, and the arithmetic is the ordinary one.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import greenlet
import torch

from speccache import CaptureError
from speccache.plugin import within_budget
from speccache_forward.layer_weights import LayerWeights
from speccache_forward.runner import Result, Runner


class StreamingRunner(Runner):
    """Holds the weights outside the layers, the layer that runs, and the next."""

    def __init__(self, weights: LayerWeights, block_tokens: int, device: torch.device) -> None:
        super().__init__(weights.model)
        self._weights = weights
        self._block_tokens = block_tokens
        # A stream of its own lets a layer's copy to the GPU run beside the previous layer.
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="speccache-layers")
        self._next_layer = self._loader.submit(self._load, 0)
        for number, layer in enumerate(weights.layers):
            layer.register_forward_pre_hook(partial(_pause, number), prepend=True)

    def run(self, forwards: Iterable[tuple[int, Callable[[], Result]]]) -> Iterator[Result]:
        for block in within_budget(forwards, lambda forward: forward[0], self._block_tokens):
            yield from self._run_block([forward for _, forward in block])

    def close(self) -> None:
        self._loader.shutdown()
        del self._weights
        super().close()

    def _run_block(self, forwards: list[Callable[[], Result]]) -> list[Result]:
        depth = len(self._weights.layers)
        samples = [greenlet.greenlet(forward) for forward in forwards]
        try:
            replies: list[Any] = [sample.switch() for sample in samples]
            for number in range(depth):
                if not all(samples) or replies != [number] * len(samples):
                    raise CaptureError(
                        f"{type(self.model).__name__} does not run each layer once, in order. "
                        "Leave out --stream-layers."
                    )
                self._next_layer.result()
                # After the last layer comes the first, for the next block.
                if depth > 1:
                    self._next_layer = self._loader.submit(self._load, (number + 1) % depth)
                replies = [sample.switch() for sample in samples]
                if depth > 1:
                    self._drop(number)
        except (RuntimeError, MemoryError):
            self._rewind()
            raise
        finally:
            for sample in filter(None, samples):
                sample.throw()
        return replies

    def _rewind(self) -> None:
        """Start over at the first layer, so that a block which ran out of memory can be retried."""
        wait([self._next_layer])
        for number in range(len(self._weights.layers)):
            self._drop(number)
        self._next_layer = self._loader.submit(self._load, 0)

    def _load(self, number: int) -> None:
        if self._copy_stream is None:
            self._weights.load(number)
            return
        # For good, since this thread does nothing else. It began on GPU 0, and going back there
        # would have every rank make a context on it.
        torch.cuda.set_device(self._copy_stream.device)
        torch.cuda.set_stream(self._copy_stream)
        self._weights.load(number)
        self._copy_stream.synchronize()

    def _drop(self, number: int) -> None:
        if self._copy_stream is not None:
            # The copy stream may reuse this memory at once, so the layer's kernels must be done.
            torch.cuda.current_stream(self._copy_stream.device).synchronize()
        self._weights.drop(number)


def _pause(number: int, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    scheduler = greenlet.getcurrent().parent
    assert scheduler is not None, "a streamed model is called only through run"
    scheduler.switch(number)
