"""Keeping the library's frames out of what IPython shows for an interrupted cell."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Quietly:
    """An interrupt that leaves this block has no traceback yet. Outside IPython it keeps it.

    Not a generator, whose frames would be added in place of those removed.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ipython = sys.modules.get("IPython")
        if (
            isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
            and ipython
            and ipython.get_ipython()
        ):
            error.__traceback__ = error.__cause__ = error.__context__ = None


def interruptible(target: T) -> T:
    """Run a function, or each public method of a class, `Quietly`."""
    if not isinstance(target, type):
        return cast(T, _wrapped(cast(Callable[..., Any], target)))
    for name, member in list(vars(target).items()):
        public = not name.startswith("_") or name in ("__next__", "__anext__")
        if public and inspect.isfunction(member) and not inspect.isgeneratorfunction(member):
            setattr(target, name, _wrapped(member))
    return target


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with Quietly():
            return await function(*args, **kwargs)

    def called(*args: Any, **kwargs: Any) -> Any:
        with Quietly():
            return function(*args, **kwargs)

    return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else called)
