"""Everything the library raises or warns with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs


class RayClusterError(Exception):
    """The base of every error of this library."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Schedulers send errors between processes, and our constructors do not take `args`.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ConfigWarning(UserWarning):
    """A config loaded, but part of it was adjusted or has no effect."""


@attrs.frozen
class Problem:
    """One thing wrong with a config.

    Attributes:
        message: What is wrong, and what to do.
        path: The key, such as `provider.worker_ips[1]`.
        file: The config file, if there is one.
        line: The line in that file.
    """

    message: str
    path: str = ""
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return ": ".join(part for part in (place, self.path, self.message) if part)


class ConfigError(RayClusterError):
    """A config, or a local file that it names, cannot be used.

    Attributes:
        problems: Every `Problem` that was found.
    """

    def __init__(self, problems: str | Iterable[Problem]) -> None:
        self.problems = (Problem(problems),) if isinstance(problems, str) else tuple(problems)
        lines = [str(problem) for problem in self.problems]
        if len(lines) > 1:
            lines.insert(0, f"{len(lines)} problems in the config:")
        super().__init__("\n  ".join(lines))


class UnreachableError(RayClusterError):
    """A host, an engine or Ray's API did not answer, refused the login, or went away.

    Attributes:
        node: The node that could not be reached.
        reason: What went wrong, without the node's name.
    """

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(f"cannot reach {node}: {reason}")
        self.node = node
        self.reason = reason


class RayApiError(UnreachableError):
    """Ray's dashboard answered, but refused the token or kept failing.

    Attributes:
        node: The head.
        reason: What the dashboard said.
        status: The HTTP status: 401 or 403 for the token, otherwise 500.
    """

    def __init__(self, node: str, reason: str, status: int) -> None:
        super().__init__(node, reason)
        self.args = (f"{node}: {reason}",)
        self.status = status


class EngineError(RayClusterError):
    """A container engine is missing, is closed to us, or refused a request."""


class ProviderError(RayClusterError):
    """A provider raised an exception that is not one of this library's. It is the `__cause__`.

    Attributes:
        node: The node that the provider was working on.
        reason: The exception's type and message.
    """

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(f"{node}: the provider raised {reason}")
        self.node = node
        self.reason = reason


class CommandError(RayClusterError):
    """A command failed on a node.

    Attributes:
        node: Where it ran.
        step: What it was run for, such as `setup`.
        command: Its text, with secrets hidden.
        exit_code: Its exit status; None if it ran out of time.
        output: The end of what it printed, with secrets hidden.
    """

    def __init__(
        self, node: str, step: str, command: str, exit_code: int | None, output: str
    ) -> None:
        ending = "ran out of time" if exit_code is None else f"failed with exit status {exit_code}"
        quoted = "".join(f"\n  | {line}" for line in output.splitlines())
        super().__init__(f"{node}: {step} {ending}: {command}{quoted}")
        self.node = node
        self.step = step
        self.command = command
        self.exit_code = exit_code
        self.output = output


class CommandTimeoutError(CommandError, TimeoutError):
    """A command was killed at its deadline.

    Attributes:
        node: Where it ran.
        step: What it was run for.
        command: Its text, with secrets hidden.
        exit_code: Always None.
        output: The end of what it printed, with secrets hidden.
    """


class DeadlineError(RayClusterError, TimeoutError):
    """A wait reached its deadline."""


class QueuedError(DeadlineError):
    """A `DeadlineError` about a machine that has not come yet, and still may."""


class ApplyError(RayClusterError):
    """An apply or a teardown did only part of its work.

    Attributes:
        failed: The error of each node that failed.
        succeeded: The nodes whose actions were completed, and not rolled back.
        skipped: The nodes whose actions were not begun, or not finished.
        rolled_back: The nodes that went back to their earlier image.
        interrupted: The `Work` that was ended before the failure.
        deleted: The `Deletion`s that took place, in whole or in part.
        kept: What was `Kept` before the failure.
    """

    def __init__(
        self,
        failed: Mapping[str, RayClusterError],
        succeeded: Sequence[str] = (),
        skipped: Sequence[str] = (),
        rolled_back: Sequence[str] = (),
        *,
        interrupted: Sequence[Any] = (),
        deleted: Sequence[Any] = (),
        kept: Sequence[Any] = (),
    ) -> None:
        self.failed = dict(failed)
        self.succeeded = tuple(succeeded)
        self.skipped = tuple(skipped)
        self.rolled_back = tuple(rolled_back)
        self.interrupted = tuple(interrupted)
        self.deleted = tuple(deleted)
        self.kept = tuple(kept)
        lines = [f"failed on {some(list(failed))}"]
        lines += list(dict.fromkeys(str(error) for error in failed.values()))[:20]
        others = {"succeeded": succeeded, "skipped": skipped, "rolled back": rolled_back}
        others |= {"interrupted": list(map(str, interrupted)), "deleted": list(map(str, deleted))}
        others["kept"] = list(map(str, kept))
        lines += [f"{label}: {some(names)}" for label, names in others.items() if names]
        super().__init__("\n".join(lines))


class StalePlanError(RayClusterError):
    """The cluster, the config or the local files are no longer what the plan saw.

    Attributes:
        moved: What has changed, such as `node gpu1` or `the config`.
    """

    def __init__(self, moved: Sequence[str]) -> None:
        super().__init__(f"the plan is out of date; plan again. What moved: {some(moved)}")
        self.moved = tuple(moved)


class ClusterBusyError(RayClusterError):
    """Someone else holds the lock of the `cluster`.

    Attributes:
        holder: Their user, machine, process and operation.
    """

    def __init__(self, cluster: str, holder: str) -> None:
        super().__init__(f"cluster {cluster} is being changed by {holder}")
        self.holder = holder


class LockLostError(RayClusterError):
    """The cluster's lock was lost in the middle of a change, which was stopped."""


class DisruptionError(RayClusterError):
    """Going on would kill running work, and the call did not allow that."""


class ConflictError(RayClusterError):
    """A host, a port or a container that the plan needs belongs to someone else.

    Args:
        *args: The message.

    Attributes:
        nodes: The nodes that are blocked; empty if the conflict is about none.
    """

    def __init__(self, *args: object, nodes: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.nodes = tuple(dict.fromkeys(nodes))


class UnlistedJobsError(ConflictError, DisruptionError):
    """A `ConflictError` about jobs that cannot be listed, which may well be a disruption too."""


class VersionMismatchError(RayClusterError):
    """Nodes would run different versions of Ray or Python."""


class FormatError(RayClusterError):
    """A saved plan or a node's record cannot be read by this release."""


class NotRunningError(RayClusterError):
    """The call needs a running cluster, or a node that the cluster does not have."""


class ServeError(RayClusterError):
    """Serve refused its config, or an application did not come to run."""


class JobError(RayClusterError):
    """A job could not be submitted or found."""


def some(names: Sequence[str], most: int = 20) -> str:
    """The first names for a message, and a count of the others."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
