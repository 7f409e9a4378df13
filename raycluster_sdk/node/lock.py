"""A lock on a host that lasts as long as its holder."""

from __future__ import annotations

import shlex
from collections.abc import AsyncIterable, Callable

from raycluster_sdk.errors import ClusterBusyError, CommandError
from raycluster_sdk.model.names import digest
from raycluster_sdk.node.node_shell import NodeShell, with_lifeline
from raycluster_sdk.runners.script import ERROR_TAIL, stream_script
from raycluster_sdk.runners.streams import Buffer

_PULSE_S = 5
# Longer than a holder takes to notice a dead link, so that it stops before another starts.
_EXPIRY_S = 30
_BUSY = 75

# In /tmp, which is local to the host, where a home may be on NFS.
_HOLD = rf"""
home=${{HOME//[^A-Za-z0-9]/_}}
file=/tmp/raycluster-$UID-$key${{home:${{#home}} > 100 ? -100 : 0}}.lock
umask 077
while :; do
    [[ -L $file ]] && {{ echo "$file is a link; remove it" >&2; exit 1; }}
    exec 7>>"$file" || exit
    flock -n -E {_BUSY} 7 || {{ status=$?; cat "$file" 2>/dev/null; exit $status; }}
    [[ $file -ef /dev/fd/7 ]] && break
done
trap 'rm -f "$file"' EXIT
printf %s "$holder" 2>/dev/null >"$file"
printf '\0'
while read -r -t {_EXPIRY_S} _; do :; done
"""


async def hold_lock(shell: NodeShell, holder: str, acquired: Callable[[], None]) -> None:
    spec = shell.spec
    said, errors = Buffer(ERROR_TAIL), Buffer(ERROR_TAIL)
    script = f"key={digest([spec.cluster, spec.name], 12)} holder={shlex.quote(holder)}{_HOLD}"

    async def listen(chunk: bytes) -> None:
        if chunk == b"\0":
            acquired()
        else:
            await said(chunk)

    async def run(lifeline: AsyncIterable[bytes]) -> int:
        return await stream_script(shell.runner, spec.name, script, listen, errors, lifeline)

    status = await with_lifeline(run, _PULSE_S)
    if status == _BUSY:
        raise ClusterBusyError(spec.cluster, said.text() or "another caller")
    if status != 0:
        raise CommandError(spec.name, "taking the lock", "flock", status, errors.text())
