import pytest

from speccache import UsageError
from speccache_objectives import map_chunks
from tests.objectives.helpers import assert_equal_with_gradients, random


def weigh(states, weights):
    return (states.sin().sum(-1) * weights,)


@pytest.mark.parametrize("dim", [-2, 1])
@pytest.mark.parametrize("chunk_tokens", [1, 2, 9])
def test_a_negative_dim_is_resolved_on_the_first_tensor(dim, chunk_tokens):
    # With a square `weights`, its own axis -2 would be as long as the right one.
    leaves = [random(5, 5, 3).requires_grad_(), random(5, 5, seed=1).requires_grad_()]
    (result,) = map_chunks(weigh, *leaves, chunk_tokens=chunk_tokens, dim=dim)
    assert_equal_with_gradients(result, weigh(*leaves)[0], leaves)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (weigh, {"dim": -4}, "must name an axis"),
        (weigh, {"dim": -1}, "one length along axis 2"),
        (weigh, {"chunk_tokens": 0}, "chunk_tokens"),
        (lambda states, weights: weights, {}, "return a tuple"),
        (lambda states, weights: (weights.sum(),), {}, "Reduce over that axis after"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(UsageError, match=message):
        map_chunks(function, random(2, 5, 3), random(2, 5), **{"chunk_tokens": 2} | options)
