# A node's batch script. Slurm ends a step's processes with the step, so the keeper starts them all
# from here. Needs $state, python.sh, processes.sh, and `remove_temp` as a function.
# shellcheck disable=SC2154 # set by those
: "${state?}" "${keeper?}" "${cluster?}" "${node?}" "${drain_s?}"
notes=${state%/*/*}/.slurm/$cluster
[[ -d $notes && /dev/stdout -ef /dev/null ]] && exec >"$notes/$node.log" 2>&1
cd || cd /

# Prints the seconds in Slurm's [[D-]H:]M:S, or fails.
seconds() {
    [[ $1 =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]] || return
    local part=("${BASH_REMATCH[@]}")
    echo $((((10#0${part[2]} * 24 + 10#0${part[4]}) * 60 + 10#${part[5]}) * 60 + 10#${part[6]}))
}

# Slurm's own warning comes up to a minute early. The limit is asked for again, as it may be raised.
await_margin() {
    local times left limit margin
    while :; do
        times=$(squeue --noheader --job="$SLURM_JOB_ID" --format='%L %l') || { sleep 30; continue; }
        left=$(seconds "${times% *}") && limit=$(seconds "${times#* }") || return
        margin=$((drain_s < limit / 3 ? drain_s : limit / 3))
        ((left <= margin)) && return
        sleep $((left - margin < 3600 ? left - margin : 3600))
    done
}

# As drain_command in node/ray_tools.py, with the raylet's own Python and variables.
drain() {
    local pid word id address program
    for pid in $(_rc_matching 'raylet/raylet$'); do
        grep -qszxF "RAYCLUSTER_RAY=$state" "/proc/$pid/environ" || continue
        while IFS= read -r -d '' word; do
            case $word in
            --node_id=*) id=${word#*=} ;;
            --gcs[-_]address=*) address=${word#*=} ;;
            --python_worker_command=\"*) program=${word#*\"} program=${program%%\"*} ;;
            --python_worker_command=*) program=${word#*=} program=${program%% *} ;;
            esac
        done <"/proc/$pid/cmdline"
        while IFS= read -r -d '' word; do export "${word?}"; done <"/proc/$pid/environ" 2>/dev/null
        # Or a stop of Ray would take this job's own script for a part of it.
        unset "${!RAYCLUSTER_@}"
        cd / && "$program" -m ray.scripts.scripts drain-node --address "$address" --node-id "$id" \
            --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "its Slurm job is about to end" \
            --deadline-remaining-seconds "$drain_s"
    done
}

trap : TERM
if ((drain_s)); then await_margin && drain & fi
"$python" -I -c "$keeper" serve "$SLURM_JOB_ID" &
wait $!
status=$?

# After a release the node's folder is gone, and this finds nothing to do.
trap '' TERM
if read -r logs 2>/dev/null <"$state/logs" && [[ -d $notes ]]; then
    rm -rf "$notes/logs/$node"
    (umask 077; mkdir -p "$notes/logs") && timeout 15 cp -r "$logs/" "$notes/logs/$node" 2>/dev/null
fi
_rc_end "RAYCLUSTER_NODE=$state" 0
remove_temp
exit "$status"
