# A supervisor runs this in the job of $node, to end it. The head's ends the queued jobs too.
# The marks tell a watch that nothing was lost, and tell the status why.
: "${state?}" "${cluster?}" "${node?}" "${is_head?}" "${prefix?}"
notes=${state%/*/*}/.slurm/$cluster
report=$(sed 's/, "workers": .*/}/' "$state/services/supervisor/report")
for file in "$notes"/*.job; do
    [[ -e $file && ($is_head || $file == "$notes/$node.job") ]] || continue
    [[ -s ${file%.job}.released ]] || echo "$report" >"${file%.job}.released"
    read -r job _ <"$file"
    [[ $job == *\;* && $file != "$notes/$node.job" ]] && scancel --clusters="${job#*;}" "${job%;*}"
done
if [[ $is_head ]]; then
    # The login node's folder outlasts the jobs.
    history=${state%/*}/login/supervisor.jsonl
    lines=$(cat "$history" "$state/supervisor.jsonl" 2>/dev/null | tail -n 200)
    (umask 077 && echo "$lines" >"$history") 2>/dev/null
    jobs=$(squeue --me --noheader --format='%i %j') || exit
    while read -r job name; do
        [[ $name == "$prefix"* && $job != "$SLURM_JOB_ID" ]] && scancel "$job"
    done <<<"$jobs"
fi
scancel "$SLURM_JOB_ID"
