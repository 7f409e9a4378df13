# Asks whether a job with the arguments "$@" would be taken, and prints the answer, the time
# and the time limit of the partition that the job would go to.
said=$(sbatch --test-only "$@" <<<'#!/bin/sh' 2>&1) || { echo "$said" >&2; exit 1; }
echo "$said"
date +'now %FT%T'
if [[ $said =~ \ in\ partition\ ([^[:space:]]+) ]]; then
    sinfo --noheader --partition="${BASH_REMATCH[1]}" --format='limit %l of %R' 2>/dev/null || :
fi
