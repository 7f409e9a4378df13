"""Keeping what jobs wrote in their `working_dir`, which lies in Ray's temp folder."""

from __future__ import annotations

from raycluster_sdk.files.keeping import job_files_script, read_kept
from raycluster_sdk.model.kept import Kept
from raycluster_sdk.node.node_shell import NodeShell, node_script


def functions(shell: NodeShell, *, keeping: bool = True) -> str:
    """Defines `keep_job_files SESSION...` and `keep_all_job_files`, which print for `read_kept`."""
    if not keeping:
        return "keep_job_files() { :; }\nkeep_all_job_files() { :; }\n"
    return node_script("job_files", kept_place=shell.kept_folder(""), keep_them=job_files_script())


def script(shell: NodeShell) -> str:
    """For root in a container, since a job may have used `sudo`."""
    return f"{functions(shell)}keep_all_job_files || exit\n"


async def keep(shell: NodeShell) -> tuple[Kept, ...]:
    output = await shell.script("keeping what jobs wrote", script(shell), root=True)
    return tuple(read_kept(shell.spec.name, output))
