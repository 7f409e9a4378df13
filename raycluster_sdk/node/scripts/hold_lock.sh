# Takes the cluster's lock, prints a NUL, and holds it until no heartbeat has come for $expiry
# seconds. If the lock is taken, prints its holder and exits with $busy.
#
# It is in /tmp, which is local to the host, where a home may be on NFS or read-only. Anyone can
# take a name there, so the lock is no one name: each caller locks a file of the user's own, and has
# the cluster if no other such file is locked.
: "${key?}" "${holder?}" "${busy?}" "${expiry?}"
home=${HOME//[^A-Za-z0-9]/_}
stem=/tmp/raycluster-$UID-$key${home:${#home} > 100 ? -100 : 0}
usual=$stem.lock
umask 077
is_ours() { [[ ! -L $1 && -f $1 && -O $1 ]]; }
give_way() { cat "$1" 2>/dev/null; exit "$busy"; }
is_held() { is_ours "$1" && { flock -ns -E "$busy" 8 8<"$1"; (($? == busy)); } 2>/dev/null; }

# The usual name comes first, since it settles a race at once and is all that 0.1 looks at.
while :; do
    if is_ours "$usual"; then
        file=$usual
        exec 7>>"$file" || exit
        flock -n -E "$busy" 7 || { status=$?; cat "$file" 2>/dev/null; exit $status; }
        is_ours "$file" && [[ $file -ef /dev/fd/7 ]] && break
        continue
    fi
    # A file gets its name once it is locked, so one that is not locked is dead.
    draft=$(mktemp "$stem.XXXXXXXX") && exec 7>>"$draft" || exit
    flock 7 || { status=$?; rm -f "$draft"; exit $status; }
    printf %s "$holder" 2>/dev/null >&7
    file=''
    if ln -T "$draft" "$usual" 2>/dev/null; then
        file=$usual
    elif ! is_ours "$usual"; then
        file=$draft.lock
        mv -T "$draft" "$file" || { rm -f "$draft"; exit 1; }
    fi
    rm -f "$draft"
    [[ $file ]] && break
done
trap 'rm -f "$file"' EXIT
printf %s "$holder" 2>/dev/null >"$file"

for other in "$usual" "$stem".????????.lock; do
    [[ $other -ef $file ]] && continue
    # Of two that came at once, the one with the later name leaves, and the other waits for that.
    for ((patience = 10; ; patience--)); do
        is_held "$other" || break
        [[ $file < $other && $patience != 0 ]] || give_way "$other"
        sleep 0.1
    done
    [[ $other != "$usual" ]] && is_ours "$other" && rm -f "$other"
done
printf '\0'
while read -r -t "$expiry" _; do :; done
