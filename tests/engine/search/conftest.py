import pytest

from tests.support.models import SMOL
from tests.support.rig import Rig


@pytest.fixture(scope="package")
def smol():
    return Rig(SMOL, pages=160, rows=16, context=128)
