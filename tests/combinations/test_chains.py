"""Captures of tiny models, taken through two further commands and then read in every way."""

import pytest

from tests.combinations import uses
from tests.combinations.chain import CONTENTS, Chain
from tests.combinations.pairs import cover_pairs, cover_values
from tests.storage.test_s3 import server, url  # noqa: F401
from tests.support.models import save_model

pytestmark = pytest.mark.filterwarnings("ignore:The layout speculators")
STEPS = ("merge", "repair", "salvage", "convert", "export")
FACTORS = {
    "first": STEPS,
    "second": STEPS,
    "contents": tuple(CONTENTS),
    "codec": ("raw", "lossless", "int8", "compact"),
    "dtype": ("bfloat16", "float16", "float32"),
    "text": ("given", "generated"),
    "launch": ("whole", "interrupted"),
}
CASES = cover_pairs(FACTORS)
# A further launch or storage meets every other choice in these.
FEW = cover_values(CASES, FACTORS)
KILLED = [
    case | {"second": "keep", "launch": "killed"}
    for case in cover_values(CASES, ["first", "contents", "codec"])
]
MERGED_AND_REPAIRED = FEW[0] | {"first": "merge", "second": "repair", "codec": "compact"}


def named(case):
    return "-".join(case.values())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {n: save_model(tmp_path_factory.mktemp(n), n) for n in ("llama", "qwen3_moe")}


def run_and_use(chain, chosen):
    cache = chain.run()
    for use in chosen:
        use(chain, cache)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in FEW else pytest.mark.slow) for case in CASES],
    ids=named,
)
def test_on_a_disk(case, models, tmp_path):
    run_and_use(Chain(case, models, tmp_path), uses.ALL)


@pytest.mark.slow
@pytest.mark.parametrize("case", KILLED, ids=named)
def test_killed_and_resumed_on_two_ranks(case, models, tmp_path):
    Chain(case, models, tmp_path).run()


@pytest.mark.s3
@pytest.mark.parametrize("case", [*FEW, *KILLED, MERGED_AND_REPAIRED], ids=named)
def test_on_s3(case, models, tmp_path, url):  # noqa: F811
    run_and_use(Chain(case, models, tmp_path, url), [uses.load, uses.compute_logits])
