# Functions that find the logs of the latest start once its processes have gone.
# shellcheck disable=SC2154 # the caller sets $state

# Sets $logs to their folder, or fails.
find_logs() {
    local temp file
    read -r logs <"$state/logs" && return
    # Ray never ran, or was started in the background or by an earlier release.
    while read -r temp; do
        logs=$temp/session_latest/logs
        for file in "$logs"/{raylet,gcs_server}*.out; do
            [[ $file -nt $state/temp ]] && return
        done
    done < <(cat "$state/temp_candidates" || { cat "$state/temp"; echo /tmp/ray; })
    logs=
    return 1
} 2>/dev/null

# Prints the path of the newest log of the program $1 with the extension $2. Ray numbers them when
# a node starts again in the same session.
newest_log() {
    local file newest=
    for file in "$logs/$1.$2" "$logs/$1".[0-9]*."$2"; do
        [[ $file -nt $newest ]] && newest=$file
    done
    [[ $newest ]] && echo "$newest"
}

# Prints the end of the log $1, without the bulk of it; ray_logs.py picks from the rest.
log_excerpt() {
    local telling='^\[[^]]* [ECF] [0-9 ]+\]|^E[0-9]{4} |ERROR|CRITICAL|Error: |Exception: '
    tail -c 200000 "$1" | grep -aE "$telling|what\(\)|SIG|[Ss]hut" | tail -n 40
} 2>/dev/null
