# Prints the node's services, as sections of facts.sh, and with $ask what could launch one here.
# Needs linger.sh if $ask.
: "${state?}" "${spare_home?}" "${ask?}"
for service in "$state"/services/*/; do
    service=${service%/} pid='' line=''
    [[ -d $service ]] || continue
    read -r pid <"$service/pid"
    read -r line <"$service/launcher"
    grep -qszxF "RAYCLUSTER_SERVICE=$service" "/proc/$pid/environ" || pid=''
    say service "${service##*/} ${line:-process} $pid "; date +%s
    [[ -s $service/report ]] && head -c 1000000 "$service/report"
done
if [[ $ask ]]; then
    # Where other users' processes are hidden, only its file tells of cron.
    has_cron() {
        grep -qsxE 'crond?' /proc/[0-9]*/comm || [[ ! -e /proc/1/comm && -e /run/crond.pid ]] || return
        line=$(crontab -l 2>&1) || [[ $line == *'no crontab'* || $line == *'No such file'* ]]
    }
    if [[ ! $spare_home ]] && _rc_may_linger; then
        say launcher systemd
    elif has_cron; then
        say launcher cron
    else
        say launcher process
    fi
fi
