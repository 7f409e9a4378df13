"""Running a check, and what came of it."""

from __future__ import annotations

import asyncio
import inspect
import reprlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import attrs

T = TypeVar("T")
E = TypeVar("E", bound=Exception)
Check = Callable[[T], Coroutine[Any, Any, None]]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


@attrs.frozen
class CheckResult:
    """The outcome of one conformance check.

    Attributes:
        name: The check's name.
        promise: What the protocol requires, in words.
        error: How the check failed, or None.
        skipped: Why the check was not run, or an empty string.
    """

    name: str
    promise: str
    error: Exception | None = None
    skipped: str = ""

    def __str__(self) -> str:
        if self.error is not None:
            cause = f"{type(self.error).__name__}: {self.error}".replace("\n", "\n        ")
            return f"FAILED  {self.name}: {self.promise}\n        {cause}"
        return f"skipped {self.name}: {self.skipped}" if self.skipped else f"passed  {self.name}"


@attrs.frozen
class Report:
    """The outcome of a conformance suite. Its `str` lists every check.

    Attributes:
        results: One result for each check, in the order in which they ran.
    """

    results: tuple[CheckResult, ...]

    @property
    def failed(self) -> tuple[str, ...]:
        """The names of the checks that failed."""
        return tuple(each.name for each in self.results if each.error is not None)

    def raise_for_failures(self) -> None:
        """Fail the calling test if any check failed.

        Raises:
            AssertionError: Holds the whole report. Its cause is the first check's error.
        """
        for each in self.results:
            if each.error is not None:
                raise AssertionError(f"broken promises:\n{self}") from each.error

    def __str__(self) -> str:
        return "\n".join(map(str, self.results))


def passing(check: Check[T]) -> CheckResult:
    """A check's name and docstring say what it is about."""
    return CheckResult(check.__name__, " ".join((inspect.getdoc(check) or "").split()))


async def attempt(check: Check[T], subject: T, timeout: float) -> CheckResult:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            await check(subject)
    except Exception as error:
        if limit.expired():
            error.args = (f"the check did not end in {timeout:g} s",)
        return attrs.evolve(passing(check), error=error)
    return passing(check)


def expect(condition: object, otherwise: str) -> None:
    """Not `assert`, which `python -O` drops."""
    if not condition:
        raise AssertionError(otherwise)


def expect_equal(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {_SHORT.repr(wanted)}, got {_SHORT.repr(found)}")


async def expect_error(what: str, kind: type[E], call: Awaitable[object]) -> E:
    try:
        result = await call
    except kind as error:
        return error
    raise AssertionError(f"{what}: expected {kind.__name__}, got {_SHORT.repr(result)}")


async def until(what: str, signal: asyncio.Event, task: asyncio.Task[Any]) -> None:
    """Wait for a sign from a call that must still be running then."""
    waiting = asyncio.create_task(signal.wait())
    try:
        await asyncio.wait([waiting, task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
    if task.done():
        raise AssertionError(f"{what}: the call ended first, with {_SHORT.repr(task.result())}")
