# Runs $_rc_ask in a login shell, and drops what the start-up files print. The shell is
# interactive, because most ~/.bashrc files return at once otherwise.
# The caller runs this too, so it must work in the bash 3.2 of macOS.
bash -l -i -c '. ~/.bashrc; unset HISTFILE; set +euC; unalias -a; (eval "$_rc_ask") >&19' \
    19>&1 >/dev/null 2>&1 </dev/null || :
