# Enters the node's Python environment, if it has one yet. The link is resolved, so that what runs
# stays in this environment when the node switches to another.
: "${_rc_state?}"
if [[ -d $_rc_state/python_env ]]; then
    VIRTUAL_ENV=$(command readlink "$_rc_state/python_env")
    export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH
    unset PYTHONHOME
fi
