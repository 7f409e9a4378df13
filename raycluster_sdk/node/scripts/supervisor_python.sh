# Sets "$@" to a Python that can run the supervisor. $rays is Ray's own, if it is within reach.
: "${rays?}"
for python in /usr/bin/python3 "$(type -P python3)" "$rays" ''; do
    [[ $python ]] && "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' && break
done 2>/dev/null
if [[ ! $python ]]; then
    echo "supervise needs Python 3.8 or later on $HOSTNAME, outside any container; install python3" >&2
    exit 1
fi
set -- "$python" -I -S -B -c
