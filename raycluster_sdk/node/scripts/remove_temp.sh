# Removes the temp folders that choose_temp.sh made, but not what jobs wrote. Needs job_files.sh.
# $usual is the path under /tmp, in case the list has gone with the node's folder.
: "${state?}" "${usual?}"
keep_all_job_files || exit
while read -r temp; do
    if [[ $temp =~ ^/tmp/ray-[0-9a-f]+/[0-9a-f]+$ ]]; then
        [[ -O ${temp%/*} && ! -L ${temp%/*} ]] || continue
        keep_job_files "$temp"/session_[0-9]* || exit
        rm -rf "$temp"
        # Older Rays put a worker's files in the head's folder.
        # shellcheck disable=SC2062 # the pattern comes from the input, and is so on no command line
        echo "${temp%/*}/" | grep -qsFf - /proc/[0-9]*/cmdline && continue
        keep_job_files "${temp%/*}"/*/session_[0-9]* || exit
        rm -rf "${temp%/*}"
    elif [[ $temp =~ /ray-[0-9a-f]{10}$ && -O $temp ]]; then
        rm -rf "$temp"
    fi
done < <(cat "$state/temp" 2>/dev/null; echo "$usual")
