# Functions that find a Ray which a step's command ran without our variables, as `sudo` and `env -i`
# do. Needs processes.sh.
# shellcheck disable=SC2154 # set by the caller and by processes.sh

# Sets $_rc_sessions to the sessions of our commands that Ray's programs run in, and
# $programs to those. _rc_note_session has noted the sessions.
find_ray_sessions() {
    local boot session began pid candidates
    _rc_sessions='' programs=''
    [[ -s $state/command_sessions ]] || return 0
    _rc_which_boot
    candidates=$(_rc_matching '(raylet/raylet|gcs/gcs_server|dashboard/dashboard\.py|bin/ray)$')
    while read -r boot session began; do
        [[ $boot == "$_rc_boot" ]] || continue
        # The number may have been given out again, to another leader or much later.
        _rc_stat "$session" && ((_rc_began != began)) && continue
        for pid in $candidates; do
            _rc_stat "$pid" && ((_rc_session == session && _rc_began - began < 3600 * 100)) &&
                _rc_sessions+=" $session" programs+=" $pid"
        done
    done <"$state/command_sessions"
}

# Prints the raylets that appeared during the latest start command outside its session, as one under
# `su` or systemd does. They are probably the command's, which is not enough to kill them.
new_raylets() {
    local boot session began pid folder=${state%/*}
    local cluster=${folder##*/}
    read -r boot session began < <(tail -n 1 "$state/command_sessions")
    for pid in $(_rc_matching 'raylet/raylet$'); do
        _rc_stat "$pid" || continue
        ((_rc_began >= began && _rc_session != session)) || continue
        [[ /proc/$pid/net/dev -ef /proc/self/net/dev ]] || continue
        # A raylet of another node has our variables or, if we cannot read those, our labels.
        grep -qsz '^RAYCLUSTER_RAY=' "/proc/$pid/environ" && continue
        grep -qsF raycluster/cluster "/proc/$pid/cmdline" &&
            ! grep -qsE "raycluster/cluster\W+$cluster([^[:alnum:]_.-]|$)" "/proc/$pid/cmdline" &&
            continue
        echo "$boot $pid $_rc_began"
    done
}

# Prints those of the raylets that new_raylets found which still run.
running_suspects() {
    local boot pid began
    [[ -s $state/suspects ]] || return 0
    _rc_which_boot
    while read -r boot pid began; do
        [[ $boot == "$_rc_boot" ]] && _rc_stat "$pid" && ((_rc_began == began)) && echo "$pid"
    done <"$state/suspects"
}
