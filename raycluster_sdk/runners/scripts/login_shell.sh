# Runs $_rc_ask in a login shell, and drops what the start-up files print. The shell is
# interactive, because most ~/.bashrc files return at once otherwise. If it still hangs after
# $limit seconds, it is killed.
# The caller runs this too, so it must work on macOS, with bash 3.2 and no `timeout`.
: "${limit?}"
shell=(bash -l -i)
if type -P timeout >/dev/null; then shell=(timeout -s KILL "$limit" "${shell[@]}"); fi
# shellcheck disable=SC2016  # The login shell expands it.
"${shell[@]}" -c '. ~/.bashrc; unset HISTFILE; set +euC; unalias -a; (eval "$_rc_ask") >&19' \
    19>&1 >/dev/null 2>&1 </dev/null || :
