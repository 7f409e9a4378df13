# Begins every script on the login node, for the cluster whose slug is $cluster.
: "${cluster?}"
# A caller may itself be inside a job, whose settings would pass to ours.
if [[ $SLURM_JOB_ID ]]; then
    unset TMPDIR OMP_NUM_THREADS GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
    unset {CUDA,ROCR,HIP}_VISIBLE_DEVICES "${!PMI@}" "${!OMPI_@}"
fi
# Some sites put Slurm on the PATH of login shells alone.
# shellcheck disable=SC1091 # the host's own file
type -P squeue >/dev/null || . /etc/profile </dev/null >/dev/null 2>&1
type -P squeue >/dev/null || exit 127
for name in "${!SLURM@}" "${!SBATCH_@}" "${!SRUN_@}" "${!SALLOC_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" \
    "${!SACCT_@}" "${!SSH_@}" XDG_RUNTIME_DIR; do
    [[ $name == SLURM_CONF* || $name == SLURM_JWT ]] || unset "$name"
done
# For each node, `NODE.job` names its job until it is released, so that a lost one can be explained.
# shellcheck disable=SC2034 # the scripts that follow read it
notes=${HOME%/}/.local/state/raycluster_sdk/.slurm/$cluster
