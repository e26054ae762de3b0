import pytest

from speccache import PreflightError, UsageError
from speccache_objectives import check_tokenizer
from tests.objectives.helpers import word_tokenizer, write_cache

WORDS = [f"w{number}" for number in range(400)]


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("tokenizer") / "cache", words=WORDS)


def test_an_equal_tokenizer_passes_until_it_gains_a_token(worded):
    transformers = pytest.importorskip("transformers")
    plain = word_tokenizer(WORDS)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(WORDS))
    for tokenizer in (plain, wrapped):
        check_tokenizer(worded, tokenizer)
        tokenizer.add_tokens(["<mask>"])
        with pytest.raises(PreflightError, match="'<mask>' is missing in the cache and 400 in the"):
            check_tokenizer(worded, tokenizer)


def test_two_swapped_ids_above_255(worded):
    words = list(WORDS)
    words[300], words[399] = words[399], words[300]
    with pytest.raises(PreflightError, match="2 of 400 tokens: 'w300' is 300 in the cache and 399"):
        check_tokenizer(worded, word_tokenizer(words))


def test_a_shorter_vocabulary(worded):
    with pytest.raises(PreflightError, match="'w399' is 399 in the cache and missing in the"):
        check_tokenizer(worded, word_tokenizer(WORDS[:-1]))


def test_nothing_to_compare_is_no_pass(worded, dataset):
    with pytest.raises(UsageError, match="does not carry a tokenizer"):
        check_tokenizer(dataset, word_tokenizer(WORDS))
    with pytest.raises(UsageError, match="not a str"):
        check_tokenizer(worded, "some/model")
