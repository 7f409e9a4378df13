# Functions that find and end our processes; see processes.py.
# shellcheck disable=SC2013,SC2046,SC2086,SC2154 # lists of process ids; the caller sets $state

# Sets $_rc_parent, $_rc_session and $_rc_began (in clock ticks since boot) for the process $1.
# Fails if it has ended.
_rc_stat() {
    local line
    { read -r line <"/proc/$1/stat"; } 2>/dev/null || return
    set -- ${line##*) }
    # shellcheck disable=SC2034 # other scripts read them
    _rc_parent=$2 _rc_session=$4 _rc_began=${20}
    [[ $1 != Z ]]
}
# Sets $_rc_boot to a word that changes when the host or the container starts anew.
_rc_which_boot() {
    local _rc_began=0
    read -r _rc_boot </proc/sys/kernel/random/boot_id
    _rc_stat 1
    _rc_boot+=/$_rc_began
}
# Prints the processes that have an argument that matches $1.
_rc_matching() {
    local file
    for file in $(grep -lszE -e "$1" /proc/[0-9]*/cmdline); do echo "${file//[^0-9]}"; done
}
# Prints the processes with the variable $1, those in $2, and their children and session mates.
# Parents come first, since a shell that saw its child killed would go on to its next command.
_rc_family() {
    local -A found sessions parent session
    local line pid up depth grew=1 marked='' by_depth=()
    for line in $(grep -lszxF -- "$1" /proc/[0-9]*/environ); do marked+=" ${line//[^0-9]}"; done
    [[ $marked$2 ]] || return 0
    for pid in $marked $2; do found[$pid]=1; done
    while read -r line; do
        pid=${line%% *}
        set -- ${line##*) }
        [[ $pid == +([0-9]) && $4 ]] && parent[$pid]=$2 session[$pid]=$4
    done < <(cat /proc/[0-9]*/stat 2>/dev/null)
    for pid in $marked; do sessions[${session[$pid]:-0}]=1; done
    for pid in $_rc_sessions; do sessions[$pid]=1; done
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
    for pid in "${!found[@]}"; do
        for ((up = pid, depth = 0; up && depth < 100; depth++)); do up=${parent[$up]:-0}; done
        by_depth[depth]+=" $pid"
    done
    echo "${by_depth[@]}"
}

# With $_rc_use_sudo, processes that a command of ours started as another user are ended too.
_rc_use_sudo=1 _rc_sessions=
# By user id: as whom sudo lets us signal that user's processes, or "-".
declare -A _rc_sudo_as=()
# Whether sudo lets us signal the process $1. It is asked once for each user.
_rc_may_sudo() {
    local key uid as
    [[ $_rc_use_sudo ]] || return
    while read -r key uid _ && [[ $key != Uid: ]]; do :; done <"/proc/$1/status"
    [[ $key == Uid: && $uid != "$UID" ]] || return
    if [[ ! ${_rc_sudo_as[$uid]} ]]; then
        _rc_sudo_as[$uid]=-
        for as in "$uid" 0; do
            sudo -n -u "#$as" kill -l </dev/null >/dev/null && _rc_sudo_as[$uid]=$as && break
            ((uid)) || break
        done
    fi
    as=${_rc_sudo_as[$uid]}
    [[ $as != - ]] && _rc_others[as]+=" $1"
}
# Leaves in $_rc_pids those of the arguments that run and that we may signal.
_rc_living() {
    local pid
    _rc_pids='' _rc_others=()
    for pid; do
        [[ $pid != "$$" && $pid != "$BASHPID" ]] && _rc_stat "$pid" &&
            { kill -0 "$pid" || _rc_may_sudo "$pid"; } && _rc_pids+=" $pid"
    done 2>/dev/null
    [[ $_rc_pids ]]
}
# Sends the signal $1 to what _rc_living last found.
_rc_signal() {
    local as
    [[ $_rc_pids ]] && kill "-$1" $_rc_pids
    for as in "${!_rc_others[@]}"; do sudo -n -u "#$as" kill "-$1" ${_rc_others[as]}; done
} </dev/null 2>/dev/null
# Ends the family of $1 and $3, by TERM for $2 twentieths of a second, then by KILL.
_rc_end() {
    local tick
    _rc_living $(_rc_family "$1" "$3") || return 0
    if (($2)); then
        _rc_signal TERM
        for ((tick = 0; tick < $2; tick++)); do
            sleep 0.05
            _rc_living $_rc_pids || break
        done
    fi
    for ((tick = 0; tick < 300; tick++)); do
        _rc_signal KILL
        _rc_living $(_rc_family "$1" "$_rc_pids") || return 0
        ((tick < 2)) || sleep 0.05
    done
    echo "these processes do not end, even when killed:$_rc_pids" >&2
    return 1
}
# Notes this shell's session. `sudo` drops our variables but keeps the session, so that is how
# unmarked.sh finds a Ray that it started.
_rc_note_session() {
    _rc_which_boot
    _rc_stat $$
    ((_rc_session == $$)) || _rc_session=-1
    echo "$_rc_boot $_rc_session $_rc_began" >>"$state/command_sessions"
}
# Ends a step's command that has outlived its caller. This must work on a read-only disk too.
_rc_end_orphan() {
    local id
    { read -r id <"$state/running"; } 2>/dev/null || return 0
    _rc_end "RAYCLUSTER_COMMAND=$id" 0 || return
    rm -f "$state/running" 2>/dev/null
    return 0
}
