# Sets "$@" to the command of the Python behind the `ray` on the PATH.
_rc_ray=$(type -P ray) && read -r _rc_line <"$_rc_ray" || exit
if [[ $_rc_line == '#!'*python* ]]; then
    # shellcheck disable=SC2086 # `/usr/bin/env python` is two words
    set -- ${_rc_line:2}
else
    set -- "${_rc_ray%/*}/python"
fi
