# RAY_DASHBOARD_ADDRESS is host:port, but Serve's CLI refuses a value without a scheme, and no
# value suits both. So `serve` alone is given the address as a URL.
# shellcheck disable=SC2154 # the login shell sets _rc_state

# For programs and jobs, which find `serve` through PATH.
if [[ -d $_rc_state && ! -e $_rc_state/bin/serve ]]; then
    # shellcheck disable=SC2016 # these lines are the wrapper's own
    {
        command mkdir "$_rc_state/bin"
        printf '%s\n' '#!/usr/bin/env bash' \
            '[[ ${RAY_DASHBOARD_ADDRESS:-://} == *://* ]] ||' \
            '    RAY_DASHBOARD_ADDRESS=http://$RAY_DASHBOARD_ADDRESS' \
            'others=:$PATH:' \
            'while [[ $others == *:"${0%/*}":* ]]; do others=${others/:"${0%/*}":/:}; done' \
            'others=${others#:}' \
            'PATH=${others%:} exec serve "$@"' >"$_rc_state/bin/.serve.$$" &&
            command chmod +x "$_rc_state/bin/.serve.$$" &&
            command mv -f "$_rc_state/bin/.serve.$$" "$_rc_state/bin/serve"
    } 2>/dev/null || :
fi
if [[ -x $_rc_state/bin/serve ]]; then export PATH=$_rc_state/bin:$PATH; fi

# For a command that activates an environment of its own, which then comes first in PATH.
if ! declare -F serve >/dev/null; then
    # shellcheck disable=SC2317,SC2329 # the user's command calls it
    function serve {
        if [[ ${RAY_DASHBOARD_ADDRESS:-://} == *://* ]]; then
            command serve "$@"
        else
            RAY_DASHBOARD_ADDRESS=http://$RAY_DASHBOARD_ADDRESS command serve "$@"
        fi
    }
fi
