"""Running one start command, and explaining it if it fails."""

from __future__ import annotations

import asyncio
import contextlib
import functools

from raycluster_sdk.errors import CommandError, NotRunningError, RayClusterError
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node import home, job_files, processes
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.ray_logs import shorten, telling_lines
from raycluster_sdk.node.ray_start import HOOK_MODULE, start_invocation
from raycluster_sdk.node.steps import Reporter, Start
from raycluster_sdk.runners.streams import Buffer

_SESSIONS_KEPT = 3
_LINES_PER_LOG = 2
# How long a cancelled start may spend on reading logs.
_LAST_LOOK_S = 2
# 20 s of an older Ray for its dashboard. One that has ended adds its return code to the line.
SLOW_DASHBOARD = "Failed to start the dashboard \n"
# Waits of Ray's that no setting lengthens, and that a busy host or a cold network disk exceeds.
_IMPATIENCE = (
    # 15 s of a raylet for its agent.
    "Timed out waiting for file",
    # 10 s of a worker for the head's raylet.
    "No node info found for head node",
    SLOW_DASHBOARD,
)
_TRIES = 3
_DIES_WITH_LOGIN = (
    "logind will kill Ray when this connection closes (KillUserProcesses), and does not let this"
    " user stay; have `sudo loginctl enable-linger USER` run there, and restart the node"
)


async def start_ray(shell: NodeShell, node: Node, step: Start, reporter: Reporter) -> None:
    """Run the step's command, or the generated command. A failure leaves no Ray running."""
    if node.spec.is_head:
        await home.set_quiet(shell, node.state.home, not node.spec.settings.usage_stats)
    seen, late_dashboard = Buffer(64_000), False

    async def output(chunk: bytes) -> None:
        await seen(chunk)
        await reporter.output(chunk)

    for tries_left in reversed(range(_TRIES)):
        seen.data.clear()
        try:
            stock = await _start_once(shell, node, step, output, seen, late_dashboard)
            if b"dies_with_login" in stock:
                reporter.notice(_DIES_WITH_LOGIN)
            return
        except CommandError:
            # The user's own command may not be safe to repeat.
            if step.command or not tries_left or not any(x in seen.text() for x in _IMPATIENCE):
                raise
        late_dashboard |= SLOW_DASHBOARD in seen.text()
        reporter.notice("Ray gave up waiting for one of its own parts, so it is started again")


async def _start_once(
    shell: NodeShell, node: Node, step: Start, output: Sink, seen: Buffer, late_dashboard: bool
) -> bytes:
    try:
        await _run_start_command(shell, node, step, output, seen, late_dashboard)
    except CommandError:
        await _take_stock(shell)
        await _show_logs(shell, output)
        # A raylet stays up after Ray has refused its versions.
        await _stop(shell, output)
        raise
    except asyncio.CancelledError:
        # The caller's deadline may have passed, and its error shows this output.
        with contextlib.suppress(TimeoutError, RayClusterError):
            async with asyncio.timeout(_LAST_LOOK_S):
                await _show_logs(shell, output)
        raise
    stock = await _take_stock(shell)
    if b"unmarked" in stock:
        stopped = await _stop(shell, output)
        raise NotRunningError(
            f"{node.name}: a start command ran Ray as another user or without its environment, so"
            f" it cannot be managed, and {'was stopped' if stopped else 'it still runs'}. Start it"
            " as this user, with no sudo, `env -i` or service"
        )
    return stock


async def _run_start_command(
    shell: NodeShell, node: Node, step: Start, output: Sink, seen: Buffer, late_dashboard: bool
) -> None:
    start = functools.partial(
        start_invocation, shell, node, step.command, step.gcs_epoch, late_dashboard=late_dashboard
    )
    call = start(hook=True)
    status = await invoke(shell, call, output, output)
    if status and f"No module named '{HOOK_MODULE}'" in seen.text():
        call = start(hook=False)
        status = await invoke(shell, call, output, output)
        await shell.script("stopping Ray's own autoscaler", node_script("end_autoscaler"))
    if status:
        # With no output, since the caller's sink has had it.
        raise CommandError(node.name, Step.START, call.command, status, "")


def stock_script(shell: NodeShell) -> str:
    script = processes.FUNCTIONS + node_script("unmarked") + node_script("oom_kills")
    return script + job_files.functions(shell) + node_script("after_start", keep=_SESSIONS_KEPT)


async def _take_stock(shell: NodeShell) -> bytes:
    """Note what the command started. The output says if that is a Ray without our markers."""
    script = "[[ -e $state/dies_with_login ]] && echo dies_with_login\n" + stock_script(shell)
    return await shell.script("noting what was started", script)


async def _stop(shell: NodeShell, output: Sink) -> bool:
    """A failure to stop goes to the output, so that it does not hide why the start failed."""
    try:
        await processes.stop_ray(shell, graceful=False)
    except CommandError as error:
        await output(f"\n{error.output}\n".encode())
        return False
    return True


async def _show_logs(shell: NodeShell, output: Sink) -> None:
    script = node_script("find_logs") + node_script("start_logs")
    found = (await shell.script("reading Ray's logs", script)).decode(errors="replace")
    lines: dict[str, str] = {}
    for excerpt in found.split("\0")[1:]:
        path, _, text = excerpt.partition("\n")
        folder, _, name = path.rpartition("/")
        for line in telling_lines(text, shutdowns=False)[-_LINES_PER_LOG:]:
            lines.setdefault(line, f"{name}: {shorten(line, 300)}\n")
    if lines:
        await output(f"\nFrom Ray's logs in {folder}:\n{''.join(lines.values())}".encode())
