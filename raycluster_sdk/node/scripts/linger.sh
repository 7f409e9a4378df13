# Functions for logind's linger, which keeps the user's systemd running while nobody is logged in.
# If we turn it on, each node that needs it leaves a file, and the last one to go turns it off.
: "${state?}"
_rc_lingering=${state%/*/*}/.linger/$HOSTNAME
_rc_lingerer=${state#"${state%/*/*}"/}
_rc_lingerer=$_rc_lingering/${_rc_lingerer/\//:}

_rc_lingers() { [[ -e /var/lib/systemd/linger/$(id -un) ]]; }
_rc_may_linger() {
    [[ -d /run/systemd/system ]] || return
    _rc_lingers || ((UID == 0)) ||
        pkcheck --action-id org.freedesktop.login1.set-self-linger --process $$
} </dev/null &>/dev/null
# Returns once the user's systemd answers.
_rc_linger() {
    local tick
    export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/run/user/$UID}
    if [[ -d $_rc_lingering ]] || ! _rc_lingers; then
        mkdir -p "$_rc_lingering" && : >"$_rc_lingerer" || return
        _rc_lingers || loginctl --no-ask-password enable-linger "$UID" || return
    fi
    for ((tick = 0; tick < 50; tick++)); do
        systemctl --user show-environment &>/dev/null && return
        sleep 0.2
    done
    echo "the user's systemd does not answer; is libpam-systemd installed?" >&2
    return 1
}
_rc_unlinger() {
    [[ -e $_rc_lingerer ]] || return 0
    rm -f "$_rc_lingerer"
    rmdir "$_rc_lingering" && loginctl --no-ask-password disable-linger "$UID"
    rmdir "${_rc_lingering%/*}"
    return 0
} 2>/dev/null
