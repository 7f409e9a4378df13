# Prints "commands" while anything that `run` began is at work here, and when the last one began.
: "${state?}"
grep -qszxF "RAYCLUSTER_RUN=$state" /proc/[0-9]*/environ && echo commands
echo "used $(stat -c %y "$state/used" 2>/dev/null)"
