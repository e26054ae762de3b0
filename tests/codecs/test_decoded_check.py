"""The writer refuses values that a lossy codec would make invalid."""

import pytest

import speccache
from speccache.codecs import hidden
from speccache.codecs.row_errors import row_errors
from tests.codecs.helpers import prompt, write


@pytest.mark.parametrize(("bits", "reason"), [(0x7F80, "NaN or Inf"), (0, "an all-zero state")])
def test_a_row_that_decodes_badly_stops_the_capture(tmp_path, monkeypatch, bits, reason):
    encode = hidden.encode

    def spoil(codec, column, values, base, loss_mask):
        given = values.copy()
        block = encode(codec, column, values, base, loss_mask)
        values[3] = bits
        return block._replace(errors=row_errors(column.field, given, values))

    monkeypatch.setattr(hidden, "encode", spoil)
    with pytest.raises(speccache.CaptureError, match=f"would give sample 'a' {reason}"):
        write(tmp_path, [prompt("a", range(10))], "compact")
