"""What a script asks to be told: log lines, and callbacks as a cluster comes up."""

from __future__ import annotations

import enum
import logging
import sys
from collections.abc import Callable
from typing import Any

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.events import ActionStarted, ApplyStarted, Event, StepFinished, StepStarted
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.model.steps import Step

Callback = Callable[[dict[str, Any]], None]

_RECORD = "%(asctime)s\t%(levelname)s -- %(message)s"
_COLOURS = {logging.WARNING: 33, logging.ERROR: 31}
_STEPS = {
    (StepStarted, Step.INITIALIZE): "run_initialization_cmd",
    (StepStarted, Step.SETUP): "run_setup_cmd",
    (StepStarted, Step.START): "start_ray_runtime",
    (StepFinished, Step.START): "start_ray_runtime_completed",
}
_EVENTS = (
    *("up_started", "ssh_keypair_downloaded", "cluster_booting_started", "acquiring_new_head_node"),
    *("head_node_acquired", "ssh_control_acquired", *_STEPS.values(), "cluster_booting_completed"),
)


class _Console(logging.Handler):
    """Writes to whatever is standard error at the time."""

    style = colour = "auto"

    def emit(self, record: logging.LogRecord) -> None:
        try:
            on_terminal = sys.stderr.isatty()
            is_pretty = self.style == "pretty" or (self.style == "auto" and on_terminal)
            line = logging.Formatter(None if is_pretty else _RECORD).format(record)
            is_coloured = self.colour == "true" or (self.colour == "auto" and on_terminal)
            if is_pretty and is_coloured and record.levelno in _COLOURS:
                line = f"\x1b[{_COLOURS[record.levelno]}m{line}\x1b[0m"
            sys.stderr.write(f"{line}\n")
        except Exception:
            self.handleError(record)


# As in Ray, both hold for the whole process.
_console = _Console(logging.INFO)
_callbacks: list[tuple[str, object, Callback]] = []


def configure_logging(
    log_style: str | None = None, color_mode: str | None = None, verbosity: int | None = None
) -> None:
    """Log each step of later calls to standard error. Without this, they print nothing.

    An argument that is left out keeps its setting.

    Args:
        log_style: `record` adds the time and the level, `pretty` does not, and `auto` is `pretty`
            on a terminal.
        color_mode: `true`, `false`, or `auto` for colours on a terminal.
        verbosity: From 1 up, the output of commands is logged too.

    Raises:
        ConfigError: An argument has none of these values.
    """
    style = _choice("log_style", log_style, _console.style, "auto", "record", "pretty")
    colour = _choice("color_mode", color_mode, _console.colour, "auto", "true", "false")
    if verbosity is not None:
        if not isinstance(verbosity, int):
            raise ConfigError(f"verbosity must be a whole number, not {verbosity!r}")
        _console.setLevel(logging.DEBUG if verbosity > 0 else logging.INFO)
    _console.style, _console.colour = style, colour
    logger = logging.getLogger("raycluster_sdk")
    logger.addHandler(_console)
    logger.setLevel(_console.level)


def _choice(argument: str, given: object, before: str, *choices: str) -> str:
    chosen = before if given is None else str(given).lower()
    if chosen not in choices:
        raise ConfigError(f"{argument} must be one of {', '.join(choices)}, not {given!r}")
    return chosen


def register_callback_handler(
    event_name: str | enum.Enum, callback: Callback | list[Callback]
) -> None:
    """Have `create_or_update_cluster` call a function at one point of the head's start.

    Args:
        event_name: A member of Ray's `CreateClusterEvent`, or its name.
        callback: A function or a list of them. Each gets a dict with `event_name`. The two events
            for commands come once for each list, and not for each command.

    Raises:
        ConfigError: Ray has no such event.
    """
    name = event_name.name if isinstance(event_name, enum.Enum) else event_name
    if name not in _EVENTS:
        raise ConfigError(f"event_name must be one of {', '.join(_EVENTS)}, not {name!r}")
    functions = callback if isinstance(callback, list) else [callback]
    _callbacks.extend((name, event_name, each) for each in functions)


def announce(name: str, **data: object) -> None:
    for wanted, event_name, callback in list(_callbacks):
        if wanted == name:
            callback({**data, "event_name": event_name})


def head_listener(head: str) -> Callable[[Event], None] | None:
    """Turns our events into Ray's. None if nobody listens."""

    def listen(event: Event) -> None:
        if isinstance(event, ApplyStarted):
            announce("cluster_booting_started")
        elif event.node != head:
            return
        elif isinstance(event, ActionStarted):
            if event.kind is ActionKind.CREATE:
                announce("acquiring_new_head_node")
            announce("head_node_acquired")
            announce("ssh_control_acquired")
        elif isinstance(event, StepStarted | StepFinished):
            announce(_STEPS.get((type(event), event.step), ""))

    return listen if _callbacks else None
