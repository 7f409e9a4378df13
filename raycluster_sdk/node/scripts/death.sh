# Prints what is known of how Ray ended, in sections that death.py parses. Part of facts.sh.
# Needs processes.sh, find_logs.sh and oom_kills.sh.
# shellcheck disable=SC2154 # set by the caller and by those scripts
say started_at; stat -c %Y "$state/temp"
declare -A noted=() noted_log=()
while read -r key value log; do noted[$key]=$value noted_log[$key]=$log; done <"$state/started"
_rc_which_boot
if [[ ${noted[boot]} ]]; then
    say same_boot; [[ ${noted[boot]} == "$_rc_boot" ]] && printf yes
fi
find_logs && say logs "$logs"
for program in raylet gcs_server; do
    log=${noted_log[$program]}
    [[ $log ]] || { [[ $logs ]] && log=$(newest_log "$program" out); }
    [[ -e $log ]] || continue
    # A raylet writes debug_state.txt every 10 s.
    written=("$log" "${log%.out}.err")
    [[ $program == raylet ]] && ! compgen -G "$logs/raylet.[0-9]*" >/dev/null &&
        written+=("$logs/debug_state.txt")
    say "$program.times"; stat -c %Y "${written[@]}"
    say "$program.out"; log_excerpt "$log"
    say "$program.err"; log_excerpt "${log%.out}.err"
done
if [[ ${noted[oom_kills]} ]] && (($(oom_kills) > noted[oom_kills])); then
    say oom_kills
    for program in raylet gcs_server; do
        dmesg | grep -qF "Killed process ${noted[$program]} ($program)" && say "$program.oom"
    done
fi
