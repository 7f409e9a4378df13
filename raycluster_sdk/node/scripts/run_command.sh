# Runs $inner, which ends in login_shell.sh, in an interactive bash. Needs processes.sh.
# If $watched, the command is ended when the caller closes our input.
# If $may_block, it is reported done once it only waits in `ray start --block`; needs blocking.sh.
: "${state?}" "${id?}" "${inner?}" "${watched?}" "${may_block?}" "${reported?}"
exec 6<&0 </dev/null
# Output goes through relays that outlive the connection, or a background process would die at its
# next print.
exec 2> >(cat >&2; exec cat >/dev/null) > >(cat; exec cat >/dev/null)
watchdog='' block_watcher=''
if [[ $watched ]]; then
    # The watchdog first opens descriptor 40, so that the inner shell, which outlives TERM, does not
    # call it off halfway.
    { read -r -u 6 _; exec 40</dev/null; _rc_end "RAYCLUSTER_COMMAND=$id" 10; } >/dev/null 2>&1 &
    watchdog=$!
    disown
fi
if [[ $may_block ]]; then
    {
        _rc_await_blocking_start 2>/dev/null && [[ ! -L /proc/$watchdog/fd/40 ]] || exit
        # From here on the command is part of Ray, and ends with it.
        kill -KILL "$watchdog"
        : >"$state/running"
        _rc_close 0
        read -r -u 6 _
        kill -KILL $$
    } &
    block_watcher=$!
    disown
fi
inner="$(declare -f _rc_open _rc_close; declare -p state)
_rc_id=$id _rc_watchdog=$watchdog _rc_reported=$reported
$inner"
{
    (export RAYCLUSTER_COMMAND=$id; exec bash --noprofile --norc -i +m -c \
        'IFS= read -r -d "" -u 9 _rc_inner; exec 9<&-; eval "$_rc_inner"') \
        6<&- 9< <(printf %s "$inner") 2>&5 5>&-
    status=$?
} 5>&2 2>/dev/null
[[ $block_watcher ]] && kill -KILL "$block_watcher" 2>/dev/null
if ((status == reported)); then
    read -r -u 6 _
elif [[ $watched ]] && read -r -t 0 -u 6; then
    while kill -0 "$watchdog" 2>/dev/null; do sleep 0.02; done
else
    [[ $watched ]] && kill -KILL "$watchdog" 2>/dev/null
    _rc_close "$status"
    exit "$status"
fi
