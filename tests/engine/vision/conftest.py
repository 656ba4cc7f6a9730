from functools import cache

import pytest

from tests.support.images import write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a family's tiny model. Shared between tests: do not change it."""
    return cache(lambda family: write_vision_model(tmp_path_factory.mktemp(family), family))
