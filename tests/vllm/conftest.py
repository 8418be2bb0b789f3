import contextlib

import pytest

from tests.vllm import official
from tests.vllm.engine import Engine


@pytest.fixture(scope="module")
def wheel(request):
    with official.importable(getattr(request, "param", official.NEWEST)):
        yield


@pytest.fixture
def start(wheel):
    with contextlib.ExitStack() as engines:
        yield lambda *args, **options: engines.enter_context(contextlib.closing(Engine(*args, **options)))


@pytest.fixture
def pair(start):
    return lambda kinds=("full",) * 4, prefill={}, decode={}: (
        start("kv_producer", kinds, **prefill),
        start("kv_consumer", kinds, **decode),
    )
