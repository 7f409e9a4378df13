# Ends the processes that have the variable $marker, with $grace twentieths of a second to end by
# themselves. Fails if a Ray of our commands is left. Needs processes.sh and unmarked.sh.
# shellcheck disable=SC2154,SC2086 # unmarked.sh sets $programs, a list of process ids
: "${state?}" "${marker?}" "${grace?}"
failed=
_rc_end_orphan || failed=1
find_ray_sessions
_rc_end "$marker=$state" "$grace" "$programs" || failed=1
[[ $failed ]] && exit 1
find_ray_sessions
if [[ $programs ]]; then
    echo "Ray still runs (process ids:$programs): one of the cluster's commands ran it as" \
        "another user, and \`sudo -n kill\` is not allowed. Stop it by hand, then try again." >&2
    exit 1
fi
if suspects=$(running_suspects); [[ $suspects ]]; then
    echo "Ray still runs (raylet" $suspects"): it appeared during a start command, but in a" \
        "session or service of its own. Stop it by hand, then try again. If it is not this" \
        "cluster's, delete $state/suspects instead." >&2
    exit 1
fi
rm -f "$state/command_sessions" "$state/suspects" 2>/dev/null
