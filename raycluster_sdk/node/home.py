"""What we keep in a node's home folder, and its removal."""

from __future__ import annotations

import contextlib

from raycluster_sdk.errors import CommandError, EngineError, UnreachableError
from raycluster_sdk.files.inline import secret_sums
from raycluster_sdk.files.ledger import delete_secrets_script
from raycluster_sdk.model.record import Record, encode
from raycluster_sdk.node import services
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.processes import NODE_MARKER, end_script
from raycluster_sdk.node.ray_start import temp_dir

RECORD_FILE = "record.json"


async def save_record(shell: NodeShell, record: Record) -> None:
    await shell.script("writing the record", _saving(record))


def saving_in_passing(shell: NodeShell, record: Record | None) -> str:
    """Bash to put into another script, which it ends if the record cannot be written."""
    return f"(set +eu\n{shell.preamble}{_saving(record)}\n) </dev/null || exit\n" if record else ""


def _saving(record: Record) -> str:
    return node_script("save_record", record=encode(record).decode())


async def set_quiet(shell: NodeShell, home: str, quiet: bool) -> None:
    verb = ': >"$state/quiet" && provide' if quiet else "release"
    script = node_script("bootstrap_file", home=home) + verb
    await shell.script("turning off Ray's outside calls", script, root=True)


async def remove_from_host(shell: NodeShell, home: str) -> None:
    script = delete_secrets_script(secret_sums(shell.spec.config)) + "(($? == 0)) || exit\n"
    script += node_script("remove_temp", usual=temp_dir(shell.folder(home)))
    script += node_script("bootstrap_file", home="") + node_script("remove")
    script = services.REMOVE_ALL + end_script(NODE_MARKER, graceful=True) + script
    await shell.script("cleaning up", script)


async def remove_temp(shell: NodeShell) -> None:
    """For a container whose RAY_TMPDIR may be a folder of its host."""
    # The container goes next, even if it can no longer run anything.
    with contextlib.suppress(CommandError, EngineError, UnreachableError):
        await shell.script("cleaning up", node_script("remove_temp", usual=""))
