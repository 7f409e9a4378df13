"""The library's waits follow the tests' clocks."""

import asyncio
import time

import pytest

from raycluster_sdk import UnreachableError
from raycluster_sdk.concurrency import Latest, Ticks, answering, now
from tests.support.clock import simulate


async def test_polling_meets_its_deadline_in_virtual_time(virtual_time):
    began = now()
    with pytest.raises(UnreachableError, match="took over 120 s"):
        async with answering("node", "looking"):
            async for _ in Ticks():
                pass
    assert (now() - began, virtual_time.elapsed) == pytest.approx((120, 120), abs=0.01)


async def test_virtual_time_stands_still_while_a_thread_works(virtual_time):
    async with asyncio.timeout(0.01):
        await asyncio.to_thread(time.sleep, 0.05)
    assert virtual_time.elapsed < 0.01


async def test_an_answer_ages_with_a_skipped_clock(clock):
    answers = iter("ab")
    latest = Latest(lambda: asyncio.sleep(0, next(answers)))
    assert await latest.get(600) + await latest.get(600) == "aa"
    clock.skip(601)
    assert await latest.get(600) == "b"


def test_a_simulation_repeats_exactly():
    async def step(n):
        await asyncio.to_thread(time.sleep, 0.001 * n)
        await asyncio.sleep(3600 * n)
        return now()

    async def main():
        return await asyncio.gather(*map(step, range(5)))

    assert simulate(main()) == simulate(main()) == pytest.approx(range(0, 18000, 3600), abs=0.01)
