# Asks whether a job with the arguments "$@" would be taken. Prints the answer, the time, and the
# time limit of the partition that the job would go to. $clusters and $partition are the job's.
: "${clusters?}" "${partition?}"
said=$(sbatch --test-only "$@" <<<'#!/bin/sh' 2>&1) || { echo "$said" >&2; exit 1; }
echo "$said"
date +'now %FT%T'
clusters=${clusters:-$SBATCH_CLUSTERS}
# With any of these, that limit may not be the one that counts.
[[ $SBATCH_QOS$SBATCH_RESERVATION || $clusters${partition:-$SBATCH_PARTITION} == *,* ]] && exit
if [[ $said =~ \ in\ partition\ ([^[:space:]]+) ]]; then
    sinfo --noheader ${clusters:+"--clusters=$clusters"} --partition="${BASH_REMATCH[1]}" \
        --format='limit %l of %R' 2>/dev/null || :
fi
