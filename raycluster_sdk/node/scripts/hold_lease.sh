# As hold_lock.sh, but in the home folder. flock cannot be trusted on a shared file system, whereas
# making a link is atomic there. The link's text is its holder, and its time the last heartbeat.
: "${key?}" "${holder?}" "${busy?}" "${expiry?}"
folder=${HOME%/}/.local/state/raycluster_sdk
file=$folder/.lock-$key
ours="$HOSTNAME.$$.$RANDOM $holder"
is_ours() { [[ $(readlink "$file") == "$ours" ]]; }
# By the file system's clock, which need not be this machine's.
is_stale() {
    local probe now beat
    probe=$(mktemp "$file.XXXXXX") || return
    now=$(stat -c %Y "$probe"); rm -f "$probe"
    beat=$(stat -c %Y "$1") && ((now - beat > expiry))
} 2>/dev/null
give_way() { printf %s "${1#* }"; exit "$busy"; }
# One client at a time, or a second would remove the link that the first has just made.
break_lock() {
    local turn=$file.breaking other
    if ln -sT "$ours" "$turn" 2>/dev/null; then
        [[ $(readlink "$file") == "$1" ]] && rm -f "$file"
        rm -f "$turn"
    elif other=$(readlink "$turn"); then
        is_stale "$turn" || give_way "$other"
        rm -f "$turn"
    fi
}
for attempt in 1 2 3 4 5; do
    # Another cluster's `down` may take away the empty folder in between.
    said=$({ mkdir -p "$folder" && ln -sT "$ours" "$file"; } 2>&1) && break
    if theirs=$(readlink "$file"); then
        is_stale "$file" || give_way "$theirs"
        break_lock "$theirs"
    fi
    ((attempt < 5)) || { echo "$said" >&2; exit 1; }
done
trap 'is_ours && rm -f "$file"; rmdir "$folder" "${folder%/*}" "${folder%/*/*}" 2>/dev/null' EXIT
printf '\0'
while read -r -t "$expiry" _ && is_ours; do touch -h "$file"; done
exit 0
