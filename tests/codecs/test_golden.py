"""The committed caches of each codec, as Arrow files."""

import polars
import pyarrow as pa
import pytest

from spec.golden import values
from tests.codecs.helpers import CODED
from tests.core.test_spec import SPEC, description_of


@pytest.mark.parametrize("codec", CODED)
def test_a_shard_is_arrow_with_each_block_once(codec):
    cache = SPEC / "golden" / f"v1-{codec}"
    shard = cache / "shards" / "000000.arrow"
    _, records, _ = description_of(shard)
    assert records[0]["chunks"][0] == records[2]["chunks"][0] == values.PREFIX
    assert records[0]["blocks"][0][:11] == records[2]["blocks"][0][:11]

    pa.ipc.open_file(shard).read_all().validate(full=True)
    spans = sorted({tuple(b[:2]) for r in records for chunk in r["blocks"] for b in chunk})
    data = shard.read_bytes()
    assert polars.read_ipc(shard)["block"].to_list() == [data[at : at + n] for at, n in spans]
