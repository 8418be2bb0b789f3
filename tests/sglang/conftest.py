import itertools
import os
from contextlib import ExitStack, contextmanager

import pytest

from tests.sglang import models, servers


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    if "EEPLAN_SGLANG_PYTHON" not in os.environ:
        pytest.skip("run with tests/sglang/run")
    return tmp_path_factory.mktemp("sglang")


@pytest.fixture(scope="session")
def model(folder):
    return models.moe(folder / "moe")


@pytest.fixture(scope="session")
def launcher(folder, model):
    """Gives a `start(kind, *flags)` whose servers end with the block."""
    numbers = itertools.count()

    @contextmanager
    def block():
        with ExitStack() as stack:

            def start(kind, *flags, model=model, **options):
                log = folder / f"{next(numbers)}-{kind.__name__}.log"
                return stack.enter_context(kind(log, model, *flags, **options))

            yield start

    return block


@pytest.fixture
def start(launcher):
    with launcher() as start:
        yield start


@pytest.fixture(scope="session")
def single(launcher):
    """One server with no part of ours, whose tokens are right by definition."""
    with launcher() as start:
        yield start(servers.Server)
