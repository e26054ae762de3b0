"""DistillKit's rows, written out byte by byte."""

import math
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import speccache

CONFIG = """\
d: 8
k: 4
exact_k: 1
exact_dtype: float16
polynomial_terms: [0, 1]
residual_bins:
- {scale_dtype: float32, element_bits: 3, num_elements: 1}
- {scale_dtype: float16, element_bits: 1, num_elements: 1}
"""


def save(folder, **columns):
    pq.write_table(pa.table(columns), folder / "data_0.parquet")


def test_a_lossy_row_is_decoded_and_put_in_order(tmp_path):
    (tmp_path / "compression_config.yaml").write_text(CONFIG)
    # The steps are -1; -2 + (6 - 4) * 0.25; -2 + 1.5 - 0.5; and -2 + 2 * 1.5.
    values = struct.pack("<efffBeB", -1, -2, 1.5, 0.25, 0b110_00000, 0.5, 0b0_0000000)
    ids = [0b101_000_11, 0b1_010_0000]
    save(
        tmp_path,
        input_ids=[[3, 4]],
        compressed_logprobs=[[list(values)]],
        bytepacked_indices=[[ids]],
    )
    dataset = speccache.Dataset(tmp_path, pad_id=0)
    assert dataset[0]["topk_logprobs"].tolist() == [[-1, -2.5, -2.5, -3.5], [-math.inf] * 4]
    assert dataset[0]["topk_ids"].tolist() == [[5, 0, 2, 7], [0] * 4]
    assert dataset.manifest.field("topk_logprobs").attributes["lossy"]
    (tmp_path / "compression_config.yaml").write_text(CONFIG.replace("float16", "float32"))
    with pytest.raises(speccache.DamagedCacheError, match="row of 18 items, and not 22"):
        speccache.Dataset(tmp_path, pad_id=0)[0]


def test_plain_columns_are_read_unless_they_are_logits(tmp_path):
    values = [[[-0.5, -1.0]], [[7.0, 2.0]]]
    save(tmp_path, input_ids=[[3, 4]] * 2, token_ids=[[[0, 6]]] * 2, top_values=values)
    dataset = speccache.Dataset(tmp_path, pad_id=0)
    assert dataset[0]["topk_ids"].tolist() == [[0, 6], [0, 0]]
    assert dataset[0]["topk_logprobs"][0].tolist() == [-0.5, -1]
    with pytest.raises(speccache.DamagedCacheError, match="no log-probabilities"):
        dataset[1]


def test_the_legacy_layout_is_refused(tmp_path):
    save(
        tmp_path, input_ids=[[3]], packed_indices=[[[1]]], exact_values=[[[1.0]]], coeffs=[[[1.0]]]
    )
    with pytest.raises(speccache.UsageError, match="legacy"):
        speccache.Dataset(tmp_path, pad_id=0)
