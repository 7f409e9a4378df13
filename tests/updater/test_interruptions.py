"""A seeded sample of the soak."""

import pytest

from tests.soak.rounds import Soak

pytestmark = [pytest.mark.ray, pytest.mark.slow]


async def test_callers_that_are_killed_or_cancelled(rack, tmp_path):
    soak = Soak(rack, tmp_path, seed=5, faults={"kill the caller": 2, "cancel": 1})
    rounds = [await soak.round(number) for number in range(1, 6)]
    await soak.take_down()
    assert {fault for _, fault in rounds} == {"kill the caller", "cancel"}
