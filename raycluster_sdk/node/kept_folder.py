"""A host's folder for files that were set aside, and its notes of what is kept elsewhere."""

from __future__ import annotations

import shlex

from raycluster_sdk.model.kept import Kept, Notes, decode_notes, encode_notes, size_text
from raycluster_sdk.model.plan import Deletion
from raycluster_sdk.model.volume import KEPT_TARGET
from raycluster_sdk.node.node_shell import NodeShell, node_script


async def read_folder(host: NodeShell, *, all_nodes: bool = False) -> tuple[Notes, list[Kept]]:
    """The notes of all the cluster's nodes in this home, and the files that were set aside."""
    folder = '"${kept%/*}"' if all_nodes else '"$kept"'
    body = f"print_notes; printf '\\0%s\\0' {folder}; list_kept {folder}"
    output = await _run(host, "looking for kept files", body)
    lines, where, *listed = output.split(b"\0")[:-1]
    notes = decode_notes(lines.splitlines(), host.spec.name)
    if not listed:
        return notes, []
    location = where.decode(errors="surrogateescape")
    detail = f"{len(listed):,} file{'s' * (len(listed) != 1)} set aside earlier"
    return notes, [
        Kept(host.spec.name, "files", KEPT_TARGET, location, sum(map(int, listed)), detail)
    ]


async def add_notes(host: NodeShell, notes: Notes) -> None:
    """A full disk must not stop a node from going, so the note may be lost."""
    await _run(host, "noting what is kept", f"add_note {shlex.quote(encode_notes(notes))} || :")


async def delete_folder(host: NodeShell) -> list[Deletion]:
    """That of all the cluster's nodes in this home, with the notes."""
    _, kept = await read_folder(host, all_nodes=True)
    await _run(host, "deleting kept files", "delete_kept")
    return [Deletion(each.node, "kept", each.location, size_text(each.size)) for each in kept]


async def _run(host: NodeShell, purpose: str, body: str) -> bytes:
    return await host.script(purpose, node_script("kept", kept_place=host.kept_folder("")) + body)
