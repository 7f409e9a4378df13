# Takes the cluster's lock, prints a NUL, and holds it until no heartbeat has come for $expiry
# seconds. If the lock is taken, prints its holder and exits with $busy.
: "${key?}" "${holder?}" "${busy?}" "${expiry?}"
# In /tmp, which is local to the host, where a home may be on NFS.
home=${HOME//[^A-Za-z0-9]/_}
file=/tmp/raycluster-$UID-$key${home:${#home} > 100 ? -100 : 0}.lock
umask 077
while :; do
    [[ -L $file ]] && { echo "$file is a link; remove it" >&2; exit 1; }
    exec 7>>"$file" || exit
    flock -n -E "$busy" 7 || { status=$?; cat "$file" 2>/dev/null; exit $status; }
    [[ $file -ef /dev/fd/7 ]] && break
done
trap 'rm -f "$file"' EXIT
printf %s "$holder" 2>/dev/null >"$file"
printf '\0'
while read -r -t "$expiry" _; do :; done
