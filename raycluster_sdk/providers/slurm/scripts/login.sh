# Begins every script on the login node, for the cluster whose slug is $cluster.
: "${cluster?}"
# A caller may itself be inside a job, whose settings would pass to ours.
if [[ $SLURM_JOB_ID ]]; then
    unset TMPDIR OMP_NUM_THREADS GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
    unset {CUDA,ROCR,HIP}_VISIBLE_DEVICES "${!PMI@}" "${!OMPI_@}"
fi
for name in "${!SLURM@}" "${!SBATCH_@}" "${!SRUN_@}" "${!SALLOC_@}" "${!SQUEUE_@}" "${!SCANCEL_@}" \
    "${!SACCT_@}" "${!SINFO_@}" "${!SSH_@}"; do
    [[ $name == SLURM_CONF* || $name == SLURM_JWT || $name == SLURM_CLUSTERS ]] || unset "$name"
done
# For each node, `NODE.job` names its job until it is released, so that a lost one can be explained.
# shellcheck disable=SC2034 # the scripts that follow read it
notes=${HOME%/}/.local/state/raycluster_sdk/.slurm/$cluster
