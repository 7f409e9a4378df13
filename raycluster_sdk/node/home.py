"""What we keep in a node's home folder, and its removal."""

from __future__ import annotations

import contextlib

from raycluster_sdk.errors import CommandError, EngineError, UnreachableError
from raycluster_sdk.files.inline import secret_sums
from raycluster_sdk.files.keeping import read_kept
from raycluster_sdk.files.ledger import delete_secrets_script
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.model.record import Record, encode
from raycluster_sdk.node import job_files, services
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


async def remove_from_host(shell: NodeShell, home: str, *, keeping: bool) -> tuple[Kept, ...]:
    """With `keeping`, what jobs wrote in Ray's temp folder is set aside and returned."""
    secrets = delete_secrets_script(secret_sums(shell.spec.config))
    script = f"(state=$node_folder\n{secrets}) || exit\n" + node_script("remove")
    output = await shell.script("cleaning up", _end_all(shell, home, keeping=keeping) + script)
    return tuple(read_kept(shell.spec.name, output))


async def retire(shell: NodeShell, home: str) -> tuple[Kept, ...]:
    """On a host, or in a container that goes next."""
    script = "" if shell.in_container else _end_all(shell, home) + "release\n"
    output = await shell.script("cleaning up", script + node_script("retire"), root=True)
    return tuple(read_kept(shell.spec.name, output))


def _end_all(shell: NodeShell, home: str, *, keeping: bool = True) -> str:
    return (
        services.REMOVE_ALL
        + end_script(NODE_MARKER, graceful=True)
        + job_files.functions(shell, keeping=keeping)
        + node_script("remove_temp", usual=temp_dir(shell.folder(home)))
        + node_script("bootstrap_file", home="")
    )


async def remove_temp(shell: NodeShell, *, keeping: bool = True) -> None:
    """For a container whose RAY_TMPDIR may be a folder of its host."""
    # The container goes next, even if it can no longer run anything.
    with contextlib.suppress(CommandError, EngineError, UnreachableError):
        script = job_files.functions(shell, keeping=keeping) + node_script("remove_temp", usual="")
        await shell.script("cleaning up", script)
