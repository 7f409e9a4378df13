# Prints what Ray's sessions on this node say of jobs: for each, Ray's events and a list of logs.
# With $job only of that one, and with $earlier not of the latest session.
: "${state?}" "${latest?}" "${job?}" "${earlier?}" "${most?}"
exec 2>/dev/null
seen=() exited='Job [^ ]+ entrypoint command exited with code [0-9]+'
while read -r logs; do
    [[ -d $logs && -O $logs ]] || continue
    [[ $earlier && $logs -ef $latest ]] && continue
    for other in "${seen[@]}"; do [[ $logs -ef $other ]] && continue 2; done
    seen+=("$logs")
    events=$logs/export_events/event_EXPORT_SUBMISSION_JOB.log
    tac "$events" | grep -aF -e "$job" | head -n $((most * 3)) | tac
    printf '\0'
    find "$logs/" -maxdepth 1 -type f -name 'job-driver-*.log' -printf '%T@ %s %p\n' |
        grep -aF -e "$job" | sort -n | tail -n "$most"
    find "$logs/jobs" -name 'supervisor-*.log' -exec grep -ahoE "$exited" {} + |
        grep -aF -e "$job" | tail -n "$most"
    printf '\0'
done < <(sed 's|$|/logs|' "$state/ray_sessions" | tac; echo "$latest")
exit 0
