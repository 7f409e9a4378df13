# Enters the node's Python environment, if it has one yet. The link is resolved, so that what runs
# stays in this environment when the node switches to another.
: "${_rc_state?}"
if [[ -d $_rc_state/python_env ]]; then
    VIRTUAL_ENV=$(command readlink "$_rc_state/python_env")
    export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH:$VIRTUAL_ENV/tools/bin
    unset PYTHONHOME
    # The build found no other place for it.
    if [[ -w ${VIRTUAL_ENV%/*}/cache && ! ${UV_CACHE_DIR-}${XDG_CACHE_HOME-} ]]; then
        export UV_CACHE_DIR=${VIRTUAL_ENV%/*}/cache
    fi
fi
