# Follows login.sh and what the login shell adds to it.
hash squeue &>/dev/null || exit 127
# Only sbatch goes by the user's default. The other commands are told where a job is.
[[ $SLURM_CLUSTERS ]] && export SBATCH_CLUSTERS=${SBATCH_CLUSTERS:-$SLURM_CLUSTERS}
unset SLURM_CLUSTERS XDG_RUNTIME_DIR
