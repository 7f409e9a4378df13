# Runs $inner, which ends in login_shell.sh, in an interactive bash. Needs processes.sh.
# If $watched, the command is ended when the caller closes our input.
: "${state?}" "${id?}" "${inner?}" "${watched?}" "${reported?}"
exec 6<&0 </dev/null
# Output goes through relays that outlive the connection, or a background process would die at its
# next print.
exec 2> >(cat >&2; exec cat >/dev/null) > >(cat; exec cat >/dev/null)
if [[ $watched ]]; then
    # The watchdog first opens descriptor 40, so that the inner shell, which outlives TERM, does not
    # call it off halfway.
    { read -r -u 6 _; exec 40</dev/null; _rc_end "RAYCLUSTER_COMMAND=$id" 10; } >/dev/null 2>&1 &
    disown
fi
inner="$(declare -f _rc_open _rc_close; declare -p state); _rc_watchdog=${watched:+$!}
_rc_reported=$reported
$inner"
{
    (export RAYCLUSTER_COMMAND=$id; exec bash --noprofile --norc -i +m -c \
        'IFS= read -r -d "" -u 9 _rc_inner; exec 9<&-; eval "$_rc_inner"') \
        6<&- 9< <(printf %s "$inner") 2>&5 5>&-
    status=$?
} 5>&2 2>/dev/null
if ((status == reported)); then
    read -r -u 6 _
elif [[ $watched ]] && read -r -t 0 -u 6; then
    while kill -0 $! 2>/dev/null; do sleep 0.02; done
else
    [[ $watched ]] && kill -KILL $! 2>/dev/null
    _rc_close "$status"
    exit "$status"
fi
