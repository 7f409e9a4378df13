"""What a change of Python environment means for a node, and which pins the cluster keeps."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from raycluster_sdk.model.plan import Change
from raycluster_sdk.model.python_env import Environment, Pins, is_within, package_name
from raycluster_sdk.model.record import Versions

# For each `python_env` section and kind of processor: the present pins, and those to go back to.
_PINS_KEPT = 3
# It begins with no package's name.
_FILES = "(files and build settings) "


def environment_items(environment: Environment) -> list[str]:
    """The parts that a record lists and that a plan compares."""
    pins = environment.pins
    return [f"python {pins.python}", *pins.packages, *([_FILES + pins.files] if pins.files else [])]


def package_changes(before: Sequence[str], after: Sequence[str]) -> list[Change]:
    """A change for each item that differs, or a single one for a whole environment."""
    if not (before and after):
        return [Change("python_env", _summary(before), _summary(after))]
    old, new = ({package_name(item): item for item in items} for items in (before, after))
    differing = [name for name in new | old if old.get(name) != new.get(name)]
    # That another version has other files goes without saying.
    shown = list(filter(None, differing)) or differing
    return [Change("python_env", old.get(name), new.get(name)) for name in shown]


def changes_versions(running: Versions | None, environment: Environment | None) -> bool:
    """Whether the environment is known to have another Ray or Python."""
    if running is None or environment is None:
        return False
    pins = environment.pins
    return pins.ray not in (None, running.ray) or not is_within(running.python, pins.python)


def pins_to_keep(wanted: Iterable[Environment], former: Iterable[Pins]) -> tuple[Pins, ...]:
    present = [each.pins for section in wanted for each in (section, *section.variants.values())]
    kept: dict[object, list[Pins]] = collections.defaultdict(list)
    for pins in dict.fromkeys((*present, *former)):
        kept[pins.group, pins.architecture].append(pins)
    return tuple(pins for each in kept.values() for pins in each[:_PINS_KEPT])


def _summary(items: Sequence[str]) -> str | None:
    """Python and Ray come first, since a long value is cut short when it is shown."""
    first = ("python", "ray")
    items = [item for item in items if not item.startswith(_FILES)]
    return ", ".join(sorted(items, key=lambda item: package_name(item) not in first)) or None
