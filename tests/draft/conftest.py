import functools

import pytest

from tests.draft.helpers import make_workspace


@pytest.fixture(scope="session")
def space(tmp_path_factory):
    return make_workspace(tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def trained(space, tmp_path_factory):
    """Gives an algorithm's briefly trained draft, and what `evaluate` says of it."""

    @functools.cache
    def train(algorithm):
        folder = tmp_path_factory.mktemp(algorithm)
        # DFlash alone never sees the token before the one that it predicts.
        space.train(algorithm, folder, max_steps=250 if algorithm == "dflash" else 100)
        return folder, space.evaluate(folder)

    return train


@pytest.fixture(params=["dspark", "dflash", "eagle3", "external"])
def algorithm(request):
    return request.param
