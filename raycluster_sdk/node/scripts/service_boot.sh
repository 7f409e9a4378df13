# In a container, has its main process start the services whenever the container starts. That is a
# bash on a terminal, whose command cannot be changed while Ray runs. $user and $home are its own.
: "${state?}" "${user?}" "${home?}"
file=$home/.bashrc
grep -qsF /etc/bash.bashrc "$BASH" && file=/etc/bash.bashrc
line="[[ -t 0 && \$UID == $user ]] && for _rc_keep in $state/services/*/keep; do"
# shellcheck disable=SC2016 # for that bash to expand
line+=' ($(type -P setsid) bash --norc "$_rc_keep" </dev/null &>/dev/null &); done'
grep -qsxF "$line" "$file" || printf '\n%s\n' "$line" >>"$file"
