import os

import pytest

from tests.support.loops import forget_accelerate


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    environment = dict(os.environ)
    yield
    forget_accelerate()
    os.environ.clear()
    os.environ.update(environment)
