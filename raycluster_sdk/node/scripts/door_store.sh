# Keeps the front door's backends: $config for HAProxy's next start, and $report for callers.
: "${state?}" "${config?}" "${report?}"
umask 077
mkdir -p "$state/services/door" && cd "$state/services/door" || exit
printf %s "$config" >backends.new && printf %s "$report" >report.new || exit
mv -f report.new report && mv -f backends.new backends.cfg
