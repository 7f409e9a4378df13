# Runs before each start command, in the shell that leads its session. Needs processes.sh.
# shellcheck disable=SC2154 # set by processes.sh
: "${state?}" "${gcs_epoch?}"
for store in "$state"/gcs/*; do [[ ${store##*/} == "$gcs_epoch" ]] || rm -rf "$store"; done
rm -f "$state/logs" "$state/started"

# `sudo` drops our variables but keeps the session, so that is how its Ray is found again.
_rc_which_boot
_rc_stat $$
((_rc_session == $$)) || _rc_session=-1
echo "$_rc_boot $_rc_session $_rc_began" >>"$state/start_sessions" || exit

# `ray start` keeps the limit on open files that it is given, which is often 1024.
files=$(ulimit -Hn)
[[ $files != unlimited ]] && ((files < 1048576)) || files=1048576
[[ $(ulimit -Sn) == unlimited ]] || (($(ulimit -Sn) >= files)) || ulimit -Sn "$files"
