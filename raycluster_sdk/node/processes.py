"""Ending the processes that we started, and no others.

All that we run carries markers in its environment. Ray rewrites that memory in some of its
processes, so the children and session mates of marked processes count too.
"""

from __future__ import annotations

from collections.abc import Iterable

from raycluster_sdk.model.state import ForeignRaylet
from raycluster_sdk.node.node_shell import NodeShell

# Each is set to the node's folder: for every command, and for those that end when Ray stops.
# RAYCLUSTER_COMMAND, in the scripts, is set to a new id for each command.
NODE_MARKER = "RAYCLUSTER_NODE"
RAY_MARKER = "RAYCLUSTER_RAY"

FUNCTIONS = r"""
# Prints the processes with the variable $1, those in $2, and their kin.
_rc_family() {
    local -A found sessions parent session
    local line pid grew=1 marked=
    for line in $(grep -lszxF -- "$1" /proc/[0-9]*/environ); do marked+=" ${line//[^0-9]}"; done
    [[ $marked$2 ]] || return 0
    for pid in $marked $2; do found[$pid]=1; done
    while read -r line; do
        pid=${line%% *}
        set -- ${line##*) }
        [[ $pid == +([0-9]) && $4 ]] && parent[$pid]=$2 session[$pid]=$4
    done < <(cat /proc/[0-9]*/stat 2>/dev/null)
    for pid in $marked; do sessions[${session[$pid]:-0}]=1; done
    unset 'sessions[0]' 'sessions[1]'
    # A runner that gives commands no session of their own shares one with who knows what.
    [[ ${session[$$]} == "$$" ]] || unset "sessions[${session[$$]:-0}]"
    while ((grew)); do
        grew=0
        for pid in "${!parent[@]}"; do
            [[ ${found[$pid]} || $pid == "$$" ]] && continue
            [[ ${found[${parent[$pid]}]}${sessions[${session[$pid]}]} ]] && found[$pid]=1 grew=1
        done
    done
    echo "${!found[@]}"
}
# Leaves in $_rc_pids those of the arguments that run and that we may signal.
_rc_living() {
    local pid line
    _rc_pids=
    for pid; do
        [[ $pid != "$$" && $pid != "$BASHPID" ]] && read -r line <"/proc/$pid/stat" &&
            [[ ${line##*) } != Z* ]] && kill -0 "$pid" && _rc_pids+=" $pid"
    done 2>/dev/null
    [[ $_rc_pids ]]
}
# Ends the family of $1 and $3, by TERM for $2 twentieths of a second, then by KILL.
_rc_end() {
    local tick
    _rc_living $(_rc_family "$1" "$3") || return 0
    if (($2)); then
        kill -TERM $_rc_pids 2>/dev/null
        for ((tick = 0; tick < $2; tick++)); do
            sleep 0.05
            _rc_living $_rc_pids || break
        done
    fi
    for ((tick = 0; tick < 300; tick++)); do
        [[ $_rc_pids ]] && kill -KILL $_rc_pids 2>/dev/null
        _rc_living $(_rc_family "$1" "$_rc_pids") || return 0
        ((tick < 2)) || sleep 0.05
    done
    echo "these processes do not end, even when killed:$_rc_pids" >&2
    return 1
}
# Ends a step's command that has outlived its caller.
_rc_end_orphan() {
    local id
    { read -r id <"$state/running"; } 2>/dev/null || return 0
    _rc_end "RAYCLUSTER_COMMAND=$id" 0 && rm -f "$state/running"
}
"""
_GRACE_TICKS = 20

# The launcher's and a person's sessions hold more than Ray, so only Ray's own programs are taken.
_EVICT = r"""
session_of() { local line; read -r line <"/proc/$1/stat" && set -- ${line##*) } && echo "$4"; }
victims=
for raylet in $raylets; do
    grep -qs raylet/raylet "/proc/$raylet/cmdline" || continue
    session=$(session_of "$raylet")
    for file in $(grep -lsE "$programs" /proc/[0-9]*/cmdline); do
        [[ $(session_of "${file//[^0-9]}" 2>/dev/null) == "$session" ]] &&
            victims+=" ${file//[^0-9]}"
    done
done
_rc_end RAYCLUSTER_NOTHING= 20 "$victims" || exit
for raylet in $raylets; do
    if grep -qs raylet/raylet "/proc/$raylet/cmdline"; then
        echo "the Ray in the way (raylet $raylet) belongs to another user; stop it by hand" >&2
        exit 1
    fi
done
"""
_RAY_PROGRAMS = (
    r"raylet/raylet|gcs/gcs_server|ray/.*(monitor|dashboard|reaper)\.py|ray\.util\.client\.server"
)


def end_script(marker: str, *, graceful: bool) -> str:
    ticks = _GRACE_TICKS * graceful
    return f'{FUNCTIONS}\n_rc_end_orphan && _rc_end "{marker}=$state" {ticks} || exit\n'


async def stop_ray(shell: NodeShell, *, graceful: bool) -> None:
    await shell.script("stopping Ray", end_script(RAY_MARKER, graceful=graceful))


async def evict(shell: NodeShell, strangers: Iterable[ForeignRaylet]) -> None:
    raylets = " ".join(str(stranger.pid) for stranger in strangers)
    if raylets:
        settings = f"raylets='{raylets}' programs='{_RAY_PROGRAMS}'"
        await shell.script("taking over", f"{settings}\n{FUNCTIONS}\n{_EVICT}")
