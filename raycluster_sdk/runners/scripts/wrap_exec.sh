# Runs a command in a container. Arguments: a random marker, then the command.
# A bare exec falls short of the CommandRunner protocol in three ways, which this makes up for.
# - A broken stream looks like a finished one. So both outputs end with the marker and the status.
# - The engine swallows output for ever once we disconnect. So it passes through two `cat`s, and
#   killing those (close_pipes.sh) closes it.
# - Two seconds after an exec ends, Docker drops the output that it has not buffered yet. So much
#   output is followed by padding, which pushes the markers out of the pipes.
# Reading the input to its end keeps the engine from resetting a connection that we still read.
_rc_mark=$1; shift
# shellcheck disable=SC2059 # the first argument is a format
_rc_say() { printf "\036$_rc_mark$1" "${@:2}"; printf "\036$_rc_mark$1" "${@:2}" >&4; }
command -v cat >/dev/null || { echo 'cat: not found'; exit 127; }
command -v setsid >/dev/null && set -- setsid "$@"
exec 4>&2 2>/dev/null
_rc_say '<'
{
    (exec -- "$@") 2>&1 >&3 3>&- 4>&- | _rc_pipe=$_rc_mark cat >&4 3>&-
    exit "${PIPESTATUS[0]}"
} 3>&1 | _rc_pipe=$_rc_mark cat
_rc_say '>%03d' "${PIPESTATUS[0]}"
{ read -r; read -r _ _rc_written; } </proc/$$/io
# shellcheck disable=SC2183 # prints spaces
if ((${_rc_written:-500000} >= 500000)); then printf %500000s; printf %500000s >&4; fi
exec cat >/dev/null
