"""What we keep in a node's home folder, and its removal."""

from __future__ import annotations

import shlex

from raycluster_sdk.model.record import Record, encode
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.processes import NODE_MARKER, end_script

RECORD_FILE = "record.json"

# Another cluster's `down` may take away the empty parents in between.
_SAVE = rf"""
for try in 1 2 3; do [[ -d $state ]] || mkdir -p -m 700 "$state" 2>/dev/null; done
[[ -d $state ]] || mkdir -p -m 700 "$state" || exit
umask 077
new=$state/record.$$
printf %s "$record" >"$new" && mv -f "$new" "$state/{RECORD_FILE}" || {{ rm -f "$new"; exit 1; }}
"""

# A head asks cloud metadata addresses where it runs, unless this file exists. Heads that need it
# say so with a file of their own, and the last one to go takes it along.
_BOOTSTRAP_FILE = r"""
file=$home/ray_bootstrap_config.yaml
notice='# Keeps Ray from calling cloud metadata services. raycluster_sdk removes it at down().'
needed() { compgen -G "${state%/*/*}/*/*/quiet" >/dev/null; }
provide() { [[ -e $file ]] || printf '%s\n{}\n' "$notice" >"$file"; }
release() {
    rm -f "$state/quiet"
    needed || ! grep -qsxF "$notice" "$file" || { rm -f "$file"; ! needed || provide; }
}
"""

_REMOVE = rf"""
release
if {{ read -r temp <"$state/temp"; }} 2>/dev/null && [[ $temp =~ ^/tmp/ray-[0-9a-f]+/[0-9a-f]+$ ]]
then
    rm -rf "$temp"
    # Older Rays put a worker's files in the head's folder.
    echo "${{temp%/*}}/" | grep -qsFf - /proc/[0-9]*/cmdline || rm -rf "${{temp%/*}}"
fi
if [[ -d $state ]]; then
    find "$state" -mindepth 1 -maxdepth 1 ! -name {RECORD_FILE} -exec rm -rf {{}} + &&
        rm -rf "$state" || exit
fi
rmdir "${{state%/*}}" "${{state%/*/*}}" "${{state%/*/*/*}}" "${{state%/*/*/*/*}}" 2>/dev/null
exit 0
"""


async def save_record(shell: NodeShell, record: Record) -> None:
    await shell.script(
        "writing the record", f"record={shlex.quote(encode(record).decode())}{_SAVE}"
    )


async def set_quiet(shell: NodeShell, home: str, quiet: bool) -> None:
    verb = ': >"$state/quiet" && provide' if quiet else "release"
    script = f"home={shlex.quote(home)}{_BOOTSTRAP_FILE}{verb}"
    await shell.script("turning off Ray's outside calls", script, root=True)


async def remove_from_host(shell: NodeShell) -> None:
    script = f"{end_script(NODE_MARKER, graceful=True)}home=$HOME{_BOOTSTRAP_FILE}{_REMOVE}"
    await shell.script("cleaning up", script)
