# Reads the start-up files as a login shell does, activates, and runs the user's command.
# invocation.py defines _rc_set_variables, _rc_after_activate and _rc_after_command.
# shellcheck disable=SC1090,SC1091,SC2154 # the host's own files; variables that the caller sets
# In braces, so that all of it is parsed before the user's aliases exist.
{
    unset HISTFILE; set +H
    _rc_path=$PATH _rc_state=$state _rc_lost=; unset state
    [ -r /etc/profile ] && . /etc/profile
    # Debian's /etc/profile resets PATH, which would hide what an image or sshd has put there.
    while [[ $_rc_path ]]; do
        [[ :$PATH: == *:"${_rc_path%%:*}":* ]] || _rc_lost+=${_rc_path%%:*}:
        [[ $_rc_path == *:* ]] && _rc_path=${_rc_path#*:} || _rc_path=
    done
    export PATH=$_rc_lost$PATH
    for _rc_file in ~/.bash_profile ~/.bash_login ~/.profile; do
        [ -r "$_rc_file" ] && { . "$_rc_file"; break; }
    done
    [ -r ~/.bashrc ] && . ~/.bashrc
    unset HISTFILE; set +euxv
    _rc_set_variables
    eval "$_rc_activate" || { _rc_status=$?; echo 'activate failed' >&2; exit $_rc_status; }
    _rc_after_activate
    _rc_open
    { (eval "$_rc_command") 2>&5 5>&- && _rc_status=0 || _rc_status=$?; } 5>&2 2>/dev/null
    set +euxv
    [[ $_rc_watchdog && -L /proc/$_rc_watchdog/fd/40 ]] && exit 143
    [[ $_rc_watchdog ]] && kill -KILL "$_rc_watchdog" 2>/dev/null
    _rc_after_command
    _rc_close "$_rc_status"
    exit "$_rc_reported"
}
