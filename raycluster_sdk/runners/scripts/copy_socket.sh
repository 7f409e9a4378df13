# Copies between the standard streams and the socket on descriptor 3. $1 is the marker.
# bash cannot half-close a socket, so that takes Perl or Python. A NUL on standard error says that
# the peer has closed.
{
    _rc_pipe=$1 cat >&3
    perl -e 'shutdown(STDIN, 1)' <&3 || "$(command -v python3 || echo python)" -S -c \
        'import socket; socket.socket(fileno=3).shutdown(socket.SHUT_WR)'
} <&0 >/dev/null 2>&1 &
_rc_pipe=$1 cat <&3
status=$?
printf '\0' >&2
wait
exit $status
