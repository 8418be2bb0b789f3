"""Each family that eeplan counts has the parameters that `transformers` gives it."""

import pytest

from eeplan.weights import Checkpoint
from eeplan.weights._families import FAMILIES
from eeplan.weights._vision import WRAPPERS
from tests.fit import oracle

pytestmark = pytest.mark.filterwarnings("ignore")
each_family = pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])


@each_family
def test_a_family_at_its_default_size(family):
    config = oracle.default_config(family)
    assert Checkpoint.from_hf_config(config).parameters == pytest.approx(oracle.parameters(config), rel=1e-4)
