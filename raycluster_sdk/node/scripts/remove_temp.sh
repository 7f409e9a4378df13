# Removes the temp folders that choose_temp.sh made.
# $usual is the path under /tmp, in case the list has gone with the node's folder.
: "${state?}" "${usual?}"
while read -r temp; do
    if [[ $temp =~ ^/tmp/ray-[0-9a-f]+/[0-9a-f]+$ ]]; then
        [[ -O ${temp%/*} && ! -L ${temp%/*} ]] || continue
        rm -rf "$temp"
        # Older Rays put a worker's files in the head's folder.
        # shellcheck disable=SC2062 # the pattern comes from the input, and is so on no command line
        echo "${temp%/*}/" | grep -qsFf - /proc/[0-9]*/cmdline || rm -rf "${temp%/*}"
    elif [[ $temp =~ /ray-[0-9a-f]{10}$ && -O $temp ]]; then
        rm -rf "$temp"
    fi
done < <(cat "$state/temp" 2>/dev/null; echo "$usual")
