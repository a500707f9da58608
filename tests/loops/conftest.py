import os
import signal

import pytest

from tests.support.loops import forget_accelerate


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):  # after `monkeypatch`, so that a slow disk outlasts it
    environment = dict(os.environ)
    yield
    forget_accelerate()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
