"""What holds for every registered sampler, and so for any that is added."""

import pytest

from raygnn.sampling.samplers.base import sampler_named
from raygnn.spec.registry import SAMPLERS
from tests.support.samplers import check_sampler


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_keeps_to_the_fan_out_and_takes_no_hidden_edge(name):
    assert sampler_named(name).name == name
    check_sampler(sampler_named(name))
