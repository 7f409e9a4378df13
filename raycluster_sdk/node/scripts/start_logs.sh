# Prints excerpts of the logs that a start wrote, each as NUL, path, newline, text.
# Needs find_logs.sh.
# shellcheck disable=SC2154 # set by the caller and by find_logs.sh
find_logs || exit 0
for log in {dashboard,dashboard_agent,runtime_env_agent}.log {dashboard,dashboard_agent}.err \
    {gcs_server,raylet}.{out,err}; do
    file=$(newest_log "${log%.*}" "${log#*.}") && [[ $file -nt $state/temp ]] || continue
    printf '\0%s\n' "$file"
    log_excerpt "$file"
done
exit 0
