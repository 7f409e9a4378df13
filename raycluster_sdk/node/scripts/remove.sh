# Removes the node's files from a host, the record last. Needs bootstrap_file.sh.
: "${state?}"
release
if { read -r temp <"$state/temp"; } 2>/dev/null && [[ $temp =~ ^/tmp/ray-[0-9a-f]+/[0-9a-f]+$ ]]
then
    rm -rf "$temp"
    # Older Rays put a worker's files in the head's folder.
    # shellcheck disable=SC2062 # the pattern comes from the input, and is so on no command line
    echo "${temp%/*}/" | grep -qsFf - /proc/[0-9]*/cmdline || rm -rf "${temp%/*}"
fi
if [[ -d $state ]]; then
    find "$state" -mindepth 1 -maxdepth 1 ! -name record.json -exec rm -rf {} + &&
        rm -rf "$state" || exit
fi
rmdir "${state%/*}" "${state%/*/*}" "${state%/*/*/*}" "${state%/*/*/*/*}" 2>/dev/null
exit 0
