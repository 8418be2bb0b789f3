import pytest

from examples.engine.checkpoint import write_tiny
from examples.engine.cluster import Cluster
from examples.engine.scenario import Traffic, prompts

TOKENS = 12


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(str(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def fixed(tiny):
    """Each prompt's request, served by two engines that never resize."""
    with Cluster(tiny, 2) as cluster:
        return Traffic(cluster, prompts(tiny), TOKENS).finish()
