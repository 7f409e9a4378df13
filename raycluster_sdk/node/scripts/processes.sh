# Functions that find and end our processes; see processes.py.
# shellcheck disable=SC2013,SC2046,SC2086,SC2154 # lists of process ids; the caller sets $state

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
