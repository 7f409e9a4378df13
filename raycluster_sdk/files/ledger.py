"""What a node remembers of its mounts, and the scripts that check it against the files.

`$state/files/format` holds the version. Beside it each mount has a folder:

    mount         the target as configured, its folder, and that folder without symlinks
    made          present if we made that folder
    inode         in a container, the folder's inode; `created` is void in any other folder
    created       the names that did not exist until we put something there
    written       the facts of what we wrote, and of what setup commands made of it
    secrets       the names that are deleted whenever they leave, and never set aside
    held/names    the names to watch
    held/facts    their kinds, modes and hashes (see `tree.describe`)
    held/stamps   their stat data; the facts are true for as long as it stays the same
    held/sum      a checksum of these three
    held/digest   the digest of the tree; empty while a sync is unfinished
    held/listing  a digest of `names` as a sync left them; absent once changes were accepted
    held/ours     present if `written` and `facts` are the same

Any other file is deleted only if it is in `created` and agrees with `written`, and is set aside
before it is overwritten unless it agrees with `written`.

Lists are sorted records that end in a NUL, so `comm` does the set arithmetic, and any file name is
safe. A name starts with `./`, at the first slash of its record.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable, Mapping

from raycluster_sdk.errors import FormatError
from raycluster_sdk.files.local import readable
from raycluster_sdk.files.remote import assign, scripts
from raycluster_sdk.model.tree import MountState

FORMAT = 1

READING = assign(format=FORMAT) + scripts("ledger")


def _fragment(options: str, body: str) -> str:
    # A shell of its own keeps the host script's options, traps and input out of it.
    return f"if [[ -d $state/files ]]; then (\n{options}\n{body}) </dev/null; fi\n"


# All expect `$state`. The check prints lines of ASCII, and writes nothing.
CHECK_SCRIPT = _fragment("set +euf +o pipefail", READING + scripts("check"))
REFRESH_SCRIPT = _fragment("set -eu +f -o pipefail", READING + scripts("ledger_writing", "refresh"))


def accept_script(*, as_ours: bool) -> str:
    """Makes what the user's commands did to mounted files no drift.

    Only setup commands' changes may be taken `as_ours`, since no job runs beside those.
    """
    body = assign(as_ours="1" * as_ours) + READING + scripts("ledger_writing", "accept")
    return _fragment("set -eu +f -o pipefail", body)


def delete_secrets_script(secret_sums: Mapping[str, Iterable[str]]) -> str:
    """For a host whose node goes. It gets the hashes of the config's secret files by target."""
    body = READING + secrets_script(secret_sums) + "delete_secrets\n"
    return _fragment("set -eu +f -o pipefail", body)


def secrets_script(secret_sums: Mapping[str, Iterable[str]]) -> str:
    script = "declare -A secret_sums=()\n"
    for target, sums in secret_sums.items():
        script += assign(target=target, sums=" ".join(sums)) + "secret_sums[$target]=$sums\n"
    return script + scripts("secrets")


def newer_format() -> FormatError:
    return FormatError(
        "a node's record of its file mounts comes from a newer release of raycluster_sdk; "
        "upgrade this one"
    )


def parse_check(output: bytes) -> dict[str, MountState]:
    """Read the output of `CHECK_SCRIPT`. A mount whose record is damaged counts as not synced."""
    states = {}
    for line in output.split():
        if line == b"newer":
            raise newer_format()
        try:
            target, digest, mark, *names, _ = base64.b64decode(line, validate=True).split(b"\0")
        except ValueError:
            continue
        touched = names == [b"touched"]
        drifted = () if touched else tuple(readable(name.removeprefix(b"./")) for name in names)
        states[target.decode(errors="surrogateescape")] = MountState(
            readable(digest) or None,
            drifted,
            accepted=mark == b"accepted",
            ours=mark == b"ours",
            touched=touched,
        )
    return states
