import pytest
import torch

from speccache import Dataset, UsageError
from speccache_objectives import DraftVocabulary
from tests.objectives.helpers import ROWS, make_prompt, write_cache


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary") / "cache"
    # Supervised: 15 three times, 9 and 12 twice, 4 once. The most frequent token, 7, never.
    prompts = [
        make_prompt(0, [7, 7, 12, 15, 15, 9], "001111"),
        make_prompt(1, [7, 7, 12, 4, 4, 4, 9, 15], "00100111"),
    ]
    write_cache(folder, prompts=prompts)
    return folder


@pytest.mark.parametrize(
    ("size", "token_ids"),
    [(1, [15]), (2, [9, 15]), (3, [9, 12, 15]), (6, [0, 1, 4, 9, 12, 15])],
)
def test_sizes_from_one_cache_with_ties_to_the_lower_id(cache, size, token_ids):
    vocabulary = DraftVocabulary.from_cache(Dataset(cache), size)
    assert vocabulary.token_ids.tolist() == token_ids
    assert [column + offset for column, offset in enumerate(vocabulary.d2t.tolist())] == token_ids
    assert vocabulary.t2d.tolist() == [token in token_ids for token in range(ROWS)]
    assert (vocabulary.d2t.dtype, vocabulary.t2d.dtype) == (torch.int64, torch.bool)


def test_several_datasets_count_by_their_weights(cache):
    parts = [Dataset(cache).subset([number]) for number in (0, 1)]
    for weights, token_ids in [(None, [9, 15]), ([0, 1], [4, 9]), ([0.1, 1], [9, 15])]:
        assert DraftVocabulary.from_cache(parts, 2, weights=weights).token_ids.tolist() == token_ids
    with pytest.raises(UsageError, match="for each Dataset"):
        DraftVocabulary.from_cache(parts, 2, weights=[1])


def test_the_identity_map_is_all_zeros(cache):
    assert DraftVocabulary.from_cache(cache, ROWS).d2t.tolist() == [0] * ROWS


def test_a_checkpoints_maps_keep_their_order():
    d2t, t2d = torch.tensor([4, -1, 0]), torch.tensor([1, 0, 1, 0, 1, 0]).bool()
    vocabulary = DraftVocabulary.from_maps(d2t, t2d)
    assert vocabulary.token_ids.tolist() == [4, 0, 2]
    assert torch.equal(vocabulary.d2t, d2t)
    assert torch.equal(vocabulary.t2d, t2d)
    with pytest.raises(UsageError, match="offsets"):
        DraftVocabulary.from_maps(vocabulary.token_ids, t2d)


@pytest.mark.parametrize("token_ids", [[], [1, 1], [-1, 2], [2, 6], [0.0, 1.0], [[1]]])
def test_bad_token_ids(token_ids):
    with pytest.raises(UsageError, match="distinct target ids"):
        DraftVocabulary(torch.tensor(token_ids), 6)


def test_bad_requests(cache):
    for size in (0, ROWS + 1):
        with pytest.raises(UsageError, match="whole number from 1 to 24"):
            DraftVocabulary.from_cache(cache, size)
