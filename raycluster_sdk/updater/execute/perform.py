"""Having a driver take one step: its deadline, its events, and its output without secrets."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable
from typing import TypeVar

from raycluster_sdk.concurrency import deadline
from raycluster_sdk.errors import CommandError, CommandTimeoutError, DeadlineError
from raycluster_sdk.events import Output, Progress
from raycluster_sdk.model.record import Record
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.steps import CommandStep, NodeStep, Reporter
from raycluster_sdk.updater.execute.context import ApplyContext

Result = TypeVar("Result")
_PROGRESS_EVERY_S = 0.1
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(rb"[\r\n]+")
_LONGEST_LINE = 16_000
_TAIL_LINES = 40
_TAIL_CHARS = 4000


async def perform(
    context: ApplyContext,
    name: str,
    what: NodeStep[Result],
    *,
    before: Record | None = None,
    after: Record | None = None,
) -> Result:
    """`before` and `after` are records that the driver saves around the step."""
    step, command = what.name, what.command if isinstance(what, CommandStep) else ""
    limits = context.limits
    seconds, limit = limits.command_timeout_s, "command_timeout_s"
    if step is Step.START and limits.ready_timeout_s < seconds:
        seconds, limit = limits.ready_timeout_s, "ready_timeout_s"
    output = StepOutput(
        lambda line: context.emit(Output(context.cluster, name, step, line)), context.redact
    )
    quiet_until = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal quiet_until
        if done >= total or context.elapsed() >= quiet_until:
            quiet_until = context.elapsed() + _PROGRESS_EVERY_S
            context.emit(Progress(context.cluster, name, step, done, total))

    def too_slow() -> DeadlineError | CommandTimeoutError:
        bound = f"{limit} ({seconds:g} s)"
        if step is Step.START:
            said = f"{output.finish()}\n(stopped at {bound})".lstrip()
            return CommandTimeoutError(
                name, step, context.redact(command or "ray start"), None, said
            )
        if command:
            return CommandTimeoutError(name, step, context.redact(command), None, output.finish())
        return DeadlineError(f"{name}: {step} outlasted {bound}")

    reporter = Reporter(
        output=output, progress=progress, notice=lambda message: context.notice(name, message)
    )
    node = context.node(name, stopping=step in (Step.DRAIN, Step.PRE_STOP))
    async with deadline(seconds, too_slow):
        try:
            driver = context.provider.driver(node)
            result = await driver.perform(what, reporter, before=before, after=after)
        except CommandError as error:
            said = context.redact(error.output) or output.finish()
            shown = context.redact(error.command)
            failure = CommandError(name, error.step, shown, error.exit_code, said)
        else:
            output.finish()
            return result
    # Raised out here, so that the original with its secrets is not attached.
    raise failure


class StepOutput:
    """A sink that reports whole lines, and keeps the last ones for an error."""

    def __init__(self, report: Callable[[str], None], redact: Redactor) -> None:
        self._report = report
        self._redact = redact
        self._partial = b""
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)

    async def __call__(self, chunk: bytes) -> None:
        *lines, partial = _LINE_END.split(self._partial + chunk)
        self._partial = partial[-_LONGEST_LINE:]
        for line in lines:
            self._take(line[-_LONGEST_LINE:])

    def finish(self) -> str:
        """Report an unfinished last line, and return the end of the output."""
        partial, self._partial = self._partial, b""
        if partial:
            self._take(partial)
        return "\n".join(self._tail)[-_TAIL_CHARS:]

    def _take(self, line: bytes) -> None:
        if text := self._redact(_COLOUR.sub("", line.decode(errors="replace"))).rstrip():
            self._tail.append(text)
            self._report(text)
