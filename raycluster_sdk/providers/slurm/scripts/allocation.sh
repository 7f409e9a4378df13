# Prints what Slurm has given to the job that this runs in, as a name and an amount on each line.
# $megabytes is from the queue, or 0. No variable tells of memory that comes from DefMemPerGPU.
: "${megabytes?}"
cpus=${SLURM_CPUS_ON_NODE:?}
echo "CPU $cpus"
# Slurm before 21.08 only lists them.
IFS=, read -ra gpus <<<"$SLURM_JOB_GPUS"
echo "GPU ${SLURM_GPUS_ON_NODE:-${#gpus[@]}}"
((megabytes)) || megabytes=${SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * cpus))}
((megabytes)) || megabytes=$((SLURM_MEM_PER_GPU * ${SLURM_GPUS_ON_NODE:-${#gpus[@]}}))
((megabytes)) || exit 0
echo "memory $((megabytes << 20))"
if read -r blocks size < <(stat -f -c '%a %S' /dev/shm); then
    echo "object_store_memory $((blocks * size * 9 / 10))"
fi
