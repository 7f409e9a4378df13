# Has `ray start` load our start hook. Runs in the user's shell, after `activate`.
# shellcheck disable=SC2154 # login_shell.sh sets $_rc_state
if [[ ! $RAY_START_HOOK ]]; then
    export RAY_START_HOOK=_raycluster_start_hook.passive_monitor
    export PYTHONPATH=$_rc_state/hook${PYTHONPATH:+:$PYTHONPATH}
    # This puts the hook back on the path of a command that sets its own PYTHONPATH.
    [[ $(type -t ray) == function ]] ||
        function ray { PYTHONPATH=$_rc_state/hook:$PYTHONPATH command ray "$@"; }
fi
