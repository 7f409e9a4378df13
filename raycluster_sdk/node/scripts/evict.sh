# Stops the Ray nodes whose raylets have the process ids $raylets. Needs processes.sh.
# The launcher's and a person's sessions hold more than Ray, so only Ray's own programs are taken.
# shellcheck disable=SC2013,SC2086 # lists of process ids and of their paths
: "${raylets?}"
programs='raylet/raylet|gcs/gcs_server|ray/.*(monitor|dashboard|reaper)\.py'
programs+='|ray\.util\.client\.server'
session_of() { local line; read -r line <"/proc/$1/stat" && set -- ${line##*) } && echo "$4"; }
# Another user's Ray is not ours to take, whatever sudo would allow.
# shellcheck disable=SC2034 # processes.sh reads it
_rc_use_sudo=
victims=
for raylet in $raylets; do
    grep -qs raylet/raylet "/proc/$raylet/cmdline" || continue
    session=$(session_of "$raylet")
    for file in $(grep -lsE "$programs" /proc/[0-9]*/cmdline); do
        [[ $(session_of "${file//[^0-9]}" 2>/dev/null) == "$session" ]] &&
            victims+=" ${file//[^0-9]}"
    done
done
_rc_end RAYCLUSTER_NOTHING= 20 "$victims" || exit
for raylet in $raylets; do
    if grep -qs raylet/raylet "/proc/$raylet/cmdline"; then
        echo "the Ray in the way (raylet $raylet) belongs to another user; stop it by hand" >&2
        exit 1
    fi
done
