# A node's batch script. Slurm ends a step's processes with the step, so the helper starts them all
# from here. Needs $node_folder, python.sh, processes.sh, and `remove_temp` as a function.
# shellcheck disable=SC2154 # set by those
: "${node_folder?}" "${side_b?}" "${helper?}" "${cluster?}" "${node?}" "${drain_s?}"
notes=${node_folder%/*/*}/.slurm/$cluster
[[ -d $notes && /dev/stdout -ef /dev/null ]] && exec >"$notes/$node.log" 2>&1
cd || cd /

# Prints the seconds in Slurm's [[D-]H:]M:S, or fails.
seconds() {
    [[ $1 =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]] || return
    local part=("${BASH_REMATCH[@]}")
    echo $((((10#0${part[2]} * 24 + 10#0${part[4]}) * 60 + 10#${part[5]}) * 60 + 10#${part[6]}))
}

# Sleeps for $1 seconds, or until the job is preempted, which Slurm tells its steps alone.
sleep_in_step() {
    local began=$SECONDS
    srun --overlap --nodes=1 --ntasks=1 --mem=0 --gres=none --mpi=none --quiet --chdir=/ \
        --job-name=raycluster-wait sleep "$1" </dev/null &>/dev/null && return
    # A site may refuse the step, and the controller may be away.
    ((SECONDS - began > 1)) || sleep $(($1 < 15 ? $1 : 15))
}

# Returns once it is time to drain, with the seconds that remain in $left.
# Slurm's own warning comes up to a minute early. The limit is asked for again, as it may be raised.
await_end() {
    local times limit preempted end pause
    while :; do
        times=$(SLURM_TIME_FORMAT=%s squeue --noheader --local --job="$SLURM_JOB_ID" \
            --Format='TimeLeft:|,TimeLimit:|,PreemptTime:|,EndTime:|') || { sleep 30; continue; }
        IFS='|' read -r left limit preempted end _ <<<"$times"
        if [[ $preempted$end != *[^0-9]* && $end ]]; then
            left=$((end - $(date +%s)))
            return
        fi
        pause=3600
        if left=$(seconds "$left") && limit=$(seconds "$limit"); then
            pause=$((left - (drain_s < limit / 3 ? drain_s : limit / 3)))
        fi
        ((pause > 0)) || return 0
        sleep_in_step $((pause < 3600 ? pause : 3600))
    done
}

# As drain_command in node/ray_tools.py, with the raylet's own Python and variables.
drain() {
    local pid word id address program
    for pid in $(_rc_matching 'raylet/raylet$'); do
        grep -qszxF -e "RAYCLUSTER_RAY=$node_folder" -e "RAYCLUSTER_RAY=$side_b" \
            "/proc/$pid/environ" || continue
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
            --deadline-remaining-seconds $((left > 0 ? left : 1))
    done
}

trap : TERM
if ((drain_s)); then await_end && drain & fi
"$python" -I -c "$helper" serve "$SLURM_JOB_ID" &
wait $!
status=$?

# After a release the node's folder is gone, and this finds nothing to do.
trap '' TERM
for state in "$node_folder" "$side_b"; do
    if read -r logs 2>/dev/null <"$state/logs" && [[ -d $notes ]]; then
        rm -rf "$notes/logs/$node"
        (umask 077; mkdir -p "$notes/logs") &&
            timeout 15 cp -r "$logs/" "$notes/logs/$node" 2>/dev/null
    fi
    _rc_end "RAYCLUSTER_NODE=$state" 0
    remove_temp
done
exit "$status"
