"""Decoding stored JSON into the model's classes, with no value taken for one of another type."""

from __future__ import annotations

import enum
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

T = TypeVar("T")


def structure(data: object, kind: type[T]) -> T:
    """Build a `kind` from parsed JSON. Keys that a later release has added are passed over.

    Raises:
        ValueError: With the path of each value that is missing or of the wrong type.
    """
    try:
        return _converter().structure(data, kind)
    except (cattrs.BaseValidationError, TypeError) as error:
        faults = cattrs.transform_error(error, format_exception=_describe)
        raise ValueError("; ".join(faults[:5])) from None


def _describe(error: BaseException, kind: object) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected a {kind.__name__}, not a {type(value).__name__}")
    return value


def _scalar(value: Any, kind: type) -> Any:
    """An enum of strings gets the hook of `str`."""
    return kind(_exactly(value, str)) if issubclass(kind, enum.Enum) else _exactly(value, kind)


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter()

    def as_tuple(value: object, hint: Any) -> tuple[Any, ...]:
        items, kinds = _exactly(value, list), typing.get_args(hint)
        kinds = kinds[:1] * len(items) if kinds[-1] is ... else kinds
        if len(items) != len(kinds):
            raise TypeError(f"expected {len(kinds)} items, not {len(items)}")
        return tuple(map(converter.structure, items, kinds))

    def as_mapping(value: object, hint: Any) -> dict[Any, Any]:
        keys, values = typing.get_args(hint)
        return {
            converter.structure(key, keys): converter.structure(item, values)
            for key, item in _exactly(value, dict).items()
        }

    def as_class(kind: Any) -> Callable[[object, Any], Any]:
        private: dict[str, Any] = {
            name: override(omit=True) for name in attrs.fields_dict(kind) if name.startswith("_")
        }
        build = make_dict_structure_fn(kind, converter, **private)
        return lambda value, _: build(_exactly(value, dict), kind)

    # Hooks by class go before all others, and these would otherwise convert whatever they get.
    for scalar in (str, int, bool):
        converter.register_structure_hook(scalar, _scalar)
    for origin, hook in ((tuple, as_tuple), (Mapping, as_mapping)):
        converter.register_structure_hook_func(functools.partial(_is_a, origin), hook)
    converter.register_structure_hook_factory(attrs.has, as_class)
    return converter


def _is_a(origin: type, hint: object) -> bool:
    return typing.get_origin(hint) is origin
