"""The scripts that keep what may be the only copy of a file, and their output."""

from __future__ import annotations

import base64
import secrets
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from raycluster_sdk.files.ledger import READING, secrets_script
from raycluster_sdk.files.remote import assign, scripts
from raycluster_sdk.model.kept import Kept, size_text
from raycluster_sdk.model.tree import PARTIAL, FileNames

# Where `volumes_script` finds each volume, under its number.
VOLUMES = "/raycluster-volumes"
_COMPARING = scripts("strict") + READING + scripts("lasting", "comparing")
# As in comparing.sh, which is too long to send with every stop.
_SAY = "say() { printf '%s ' \"$@\"; base64 -w0; echo; }\n"


def keeping_script(kept_dir: str) -> str:
    """Defines `set_aside`. What it keeps in one run gets a folder that is named by the time."""
    name = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)
    return assign(kept=kept_dir, round=name) + scripts("keeping")


def job_files_script() -> str:
    """See scripts/job_files.sh. It expects `$kept`, `$owner` and `$packages`."""
    return scripts("strict") + _SAY + scripts("keeping", "job_files")


def rescue_script(kept_dir: str, results: str, owner: str) -> str:
    """See scripts/rescue.sh. It expects `$state`."""
    variables = assign(results=results, owner=owner, sources="none")
    return variables + _COMPARING + keeping_script(kept_dir) + scripts("rescue")


def volumes_script(
    paths: Sequence[str],
    homes: Mapping[str, int],
    secret_sums: Mapping[str, Iterable[str]],
    *,
    prune: bool,
) -> str:
    """See scripts/volumes.sh. It expects `$state`."""
    script = assign(volumes=VOLUMES, prune="1" * prune, partial=PARTIAL, owner="0", sources="none")
    script += f"paths=({shlex.join(paths)})\ndeclare -A homes=()\n"
    script += "".join(f"homes[{name}]={number}\n" for name, number in homes.items())
    return script + _COMPARING + secrets_script(secret_sums) + scripts("keeping", "volumes")


def read_kept(node: str, output: bytes) -> Iterator[Kept]:
    """Read what `set_aside` printed."""
    for target, folder, total, *measured in said(b"kept", output):
        size, names = read_measure(measured)
        detail = f"{names}; {size_text(int(total))} are set aside on this node in all"
        yield Kept(node, "files", _text(target), _text(folder), size, detail)


def said(kind: bytes, output: bytes) -> Iterator[list[bytes]]:
    """The records of each whole line that `say KIND` printed."""
    for line in output.split(b"\n")[:-1]:
        word, _, text = line.partition(b" ")
        if word == kind:
            yield base64.b64decode(text).split(b"\0")[:-1]


def read_measure(records: Sequence[bytes]) -> tuple[int, FileNames]:
    """Read what `measure` printed: the bytes, and the files."""
    size, count, *names = records
    return int(size), attrs.evolve(FileNames.of(names), count=int(count))


def _text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")
