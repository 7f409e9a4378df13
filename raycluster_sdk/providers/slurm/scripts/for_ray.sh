# Puts what Slurm has given a job into the variables that Ray reads. Part of the batch script.

# Slurm names AMD's GPUs in a variable that Ray refuses alone. HIP counts within that list.
# Unless a site says which make it has, Slurm sets the variables of all makes.
if [[ $ROCR_VISIBLE_DEVICES && ! $HIP_VISIBLE_DEVICES && ! -e /dev/nvidiactl ]]; then
    IFS=, read -ra gpus <<<"$ROCR_VISIBLE_DEVICES"
    HIP_VISIBLE_DEVICES=$(seq -s , 0 $((${#gpus[@]} - 1)))
    export HIP_VISIBLE_DEVICES
    # These would count within the list too, but hold the machine's numbers.
    [[ -e /dev/kfd ]] && unset CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
fi

# Whether the kernel holds this job to well under the machine's memory.
is_confined() {
    local kilobytes controllers group file limit
    read -r _ kilobytes _ </proc/meminfo
    while IFS=: read -r _ controllers group; do
        [[ ! $controllers || $controllers == memory ]] || continue
        # Ray does see a limit at the root.
        while [[ $group == /?* ]]; do
            for file in "/sys/fs/cgroup/$controllers$group"/memory.{max,limit_in_bytes}; do
                read -r limit <"$file" && [[ $limit != max ]] &&
                    ((limit / 1024 < kilobytes * 9 / 10)) && return
            done
            group=${group%/*}
        done
    done </proc/self/cgroup
    return 1
} 2>/dev/null
# Ray's monitor watches the whole machine. It would never act on this job's limit, and would kill
# this job's tasks for what its neighbours use.
is_confined && export RAY_memory_monitor_refresh_ms=${RAY_memory_monitor_refresh_ms:-0}
