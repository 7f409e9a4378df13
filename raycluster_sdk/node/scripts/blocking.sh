# Functions that tell when a start command waits in `ray start --block`. Needs processes.sh.
# shellcheck disable=SC2154 # set by the caller and by processes.sh

# Sets $raylet and $starter if a `ray start --block` below this shell has started its raylet.
_rc_find_blocking_start() {
    for raylet in $(_rc_matching 'raylet/raylet$'); do
        _rc_stat "$raylet" || continue
        starter=$_rc_parent
        grep -qszxF -e --block "/proc/$starter/cmdline" || continue
        while ((_rc_parent > 1 && _rc_parent != $$)) && _rc_stat "$_rc_parent"; do :; done
        ((_rc_parent == $$)) && return
    done
    return 1
}

# Waits until there is one that has nothing left to do. Fails once the caller has gone.
_rc_await_blocking_start() {
    local raylet starter temp ignored seen=0 patience=50
    while read -r -t 0.2 -u 6 _ || (($? > 128)); do
        _rc_find_blocking_start || { seen=0; continue; }
        # A shell has what it starts with `&` ignore SIGQUIT. Such a command may have more to do.
        read -r _ ignored < <(grep -s ^SigIgn: "/proc/$starter/status")
        ((++seen > patience)) && return
        ((16#${ignored:-0} & 4)) && continue
        # Ray writes this file last, after the checks that can still fail the start.
        IFS= read -r -d '' temp < <(grep -sz '^--temp_dir=' "/proc/$raylet/cmdline")
        [[ ${temp#*=}/ray_current_cluster -nt $state/command_sessions ]] && return
    done
    return 1
}
