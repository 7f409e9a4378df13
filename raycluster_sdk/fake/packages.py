"""The fake provider's package index. It asks no real one, and its packages need no others."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.python_env import Unresolved, package_name


class FakeIndex:
    """A package that was never published has every version that is asked for by name."""

    def __init__(self, ray: str) -> None:
        self._usual = {"ray": ray}
        self._published: dict[str, list[str]] = collections.defaultdict(list)

    def publish(self, name: str, version: str) -> None:
        self._published[package_name(name)].append(version)

    def resolve(self, wanted: Unresolved) -> Iterator[str]:
        from packaging.requirements import Requirement
        from packaging.specifiers import SpecifierSet
        from packaging.version import Version

        preferred = dict(pin.split("==") for pin in wanted.preferred if " @ " not in pin)
        args = wanted.sources.args
        upgrades = [b for a, b in itertools.pairwise(args) if a in ("--upgrade-package", "-P")]
        moving = preferred if {"--upgrade", "-U"} & {*args} else map(package_name, upgrades)
        for name in [each for each in moving if self._published[each]]:
            preferred.pop(name, None)
        texts = (*wanted.requirements, *wanted.constraints, *upgrades)
        for name in sorted(set(map(package_name, wanted.requirements))):
            asked = [Requirement(text) for text in texts if package_name(text) == name]
            if url := next((each.url for each in asked if each.url), None):
                yield f"{name} @ {url}"
                continue
            bounds = SpecifierSet(",".join(str(each.specifier) for each in asked))
            named = [each.version.removesuffix(".*") for each in bounds]
            usual = [self._usual.get(name, "1.0"), *named, *(f"{each}.1" for each in named), "0"]
            versions = sorted(self._published[name], key=Version, reverse=True) or usual
            choices = [*([preferred[name]] if name in preferred else []), *versions]
            version = next(iter(bounds.filter(choices)), None)
            if version is None:
                raise ConfigError(f"uv could not resolve the packages: there is no {name}{bounds}")
            yield f"{name}=={version}"
