# Reads the start-up files as a login shell does, activates, and runs the user's command.
# invocation.py defines _rc_set_variables and _rc_after_activate.
# shellcheck disable=SC1090,SC1091,SC2154 # the host's own files; variables that the caller sets
# In braces, so that all of it is parsed before the user's aliases exist.
{
    # Tells the caller what to blame, should this shell hang or end before the command.
    _rc_stage() {
        # The watchdog has only ended what hung, since an interactive shell ignores TERM.
        [[ $_rc_watchdog && -L /proc/$_rc_watchdog/fd/40 ]] && exit 143
        builtin printf '\036@%s\n' "$1" >&2
    }
    unset HISTFILE; set +H
    _rc_path=$PATH _rc_state=$state _rc_lost=; unset state
    _rc_stage /etc/profile
    [ -r /etc/profile ] && . /etc/profile
    # Debian's /etc/profile resets PATH, which would hide what an image or sshd has put there.
    while [[ $_rc_path ]]; do
        [[ :$PATH: == *:"${_rc_path%%:*}":* ]] || _rc_lost+=${_rc_path%%:*}:
        [[ $_rc_path == *:* ]] && _rc_path=${_rc_path#*:} || _rc_path=
    done
    export PATH=$_rc_lost$PATH
    # shellcheck disable=SC2088 # the names are for people
    {
        for _rc_file in .bash_profile .bash_login .profile; do
            [ -r ~/"$_rc_file" ] && { _rc_stage "~/$_rc_file"; . ~/"$_rc_file"; break; }
        done
        [ -r ~/.bashrc ] && { _rc_stage '~/.bashrc'; . ~/.bashrc; }
    }
    unset HISTFILE; set +euxv
    _rc_stage activate
    _rc_set_variables
    eval "$_rc_activate" || exit
    _rc_stage ready
    _rc_after_activate
    _rc_open
    { (eval "$_rc_command") 2>&5 5>&- && _rc_status=0 || _rc_status=$?; } 5>&2 2>/dev/null
    set +euxv
    # After a blocking start the watchdog is long gone, and its id may be another process's.
    if [[ $_rc_watchdog ]] && IFS= read -r _rc_line 2>/dev/null <"/proc/$_rc_watchdog/stat" &&
        [[ $_rc_line == *") "?" $PPID "* ]]; then
        [[ -L /proc/$_rc_watchdog/fd/40 ]] && exit 143
        kill -KILL "$_rc_watchdog" 2>/dev/null
    fi
    IFS= read -r _rc_line 2>/dev/null <"$_rc_state/running" && [[ $_rc_line == "$_rc_id" ]] &&
        : >|"$_rc_state/running"
    _rc_close "$_rc_status"
    exit "$_rc_reported"
}
