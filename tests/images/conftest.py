import pytest

from tests.images.files import FileServer


@pytest.fixture
def files():
    with FileServer() as server:
        yield server
