"""How many tokens a Loader reads of each sample, and how many the sample takes in a batch."""

import numpy as np

from speccache.errors import UsageError
from speccache.loading.order import Numbers
from speccache.loading.packing import padded_lengths


class SampleLengths:
    def __init__(
        self,
        lengths: Numbers,
        max_length: int | None,
        lookahead: int,
        cp_size: int | None,
        max_tokens: int | None,
    ) -> None:
        self._max_length, self._lookahead = max_length, lookahead
        self._cp_size, self._max_tokens = cp_size, max_tokens
        self.read, self.spans = self._derive(lengths)

    def correct(self, samples: Numbers, lengths: Numbers) -> None:
        """Replace planned lengths with those that a capture has written."""
        if len(samples):
            self.read[samples], self.spans[samples] = self._derive(lengths)

    def _derive(self, lengths: Numbers) -> tuple[Numbers, Numbers]:
        read, max_tokens, cp_size = lengths, self._max_tokens, self._cp_size
        if self._max_length:
            most = min(self._max_length, int(lengths.max()))
            read, lengths = np.minimum(lengths, most + self._lookahead), np.minimum(lengths, most)
        spans = padded_lengths(lengths, cp_size)
        if max_tokens and spans.max() > max_tokens:
            fits = max_tokens - max_tokens % (2 * cp_size if cp_size else 1)
            raise UsageError(
                f"The longest sample takes {spans.max():,} tokens, and max_tokens is "
                f"{max_tokens:,}. Raise it"
                + (f", or cut samples with max_length={fits}." if fits else ".")
            )
        return read, spans
