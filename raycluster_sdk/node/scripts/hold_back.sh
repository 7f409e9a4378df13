# Has a supervisor give up a start that it has begun, and make no other until its next orders.
# It is ended instead if $entirely, or if it is itself ending the node. Needs processes.sh.
: "${state?}" "${entirely?}"
supervisor=$state/services/supervisor
if [[ -d $supervisor ]]; then
    rm -f "$supervisor/meant_to_run"
    flock -w 30 "$supervisor/turn" true
    if [[ $entirely ]] || grep -qs '"ended": [0-9]' "$supervisor/report"; then
        rm -f "$supervisor/run"
        _rc_end "RAYCLUSTER_SERVICE=$supervisor" 0
    fi
fi 2>/dev/null
:
