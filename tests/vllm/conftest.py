import contextlib

import pytest

from tests.vllm import official
from tests.vllm.engine import Engine


@pytest.fixture(scope="module")
def wheel():
    with official.importable():
        yield


@pytest.fixture
def start(wheel):
    with contextlib.ExitStack() as engines:
        yield lambda *args, **options: engines.enter_context(contextlib.closing(Engine(*args, **options)))
