# Prints what the supervisor needs to know of the place where Ray runs, a fact on each line.
# Needs processes.sh and find_logs.sh.
: "${state?}"
exec 2>/dev/null
raylet=''
for pid in $(_rc_matching '(raylet/raylet|gcs/gcs_server)$'); do
    grep -qszxF "RAYCLUSTER_RAY=$state" "/proc/$pid/environ" || continue
    command=$(tr '\0\n' '\t' <"/proc/$pid/cmdline")
    program=${command%%$'\t'*}
    echo "${program##*/} $command"
    [[ $program == */raylet ]] && raylet=1
done
if [[ ! $raylet ]] && find_logs && log=$(newest_log raylet out); then
    [[ $log -nt $state/temp ]] && log_excerpt "$log" | grep -q AUTOSCALER_DRAIN && echo drained
fi
:
