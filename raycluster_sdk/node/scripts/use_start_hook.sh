# Has `ray start` load start_hook.py, which calls the user's own hook in turn. Runs in the user's
# shell, after `activate`.
# shellcheck disable=SC2154 # login_shell.sh sets $_rc_state
[[ ${RAY_START_HOOK-} ]] && export RAYCLUSTER_USERS_START_HOOK=$RAY_START_HOOK
export RAY_START_HOOK=_raycluster_start_hook.prepare
export PYTHONPATH=$_rc_state/hook${PYTHONPATH:+:$PYTHONPATH}
# This puts the hook back on the path of a command that sets its own PYTHONPATH.
[[ $(type -t ray) == function ]] ||
    function ray { PYTHONPATH=$_rc_state/hook:$PYTHONPATH command ray "$@"; }
