# Removes the node's files from a host, the record last. Needs bootstrap_file.sh.
: "${state?}" "${node_folder?}" "${spare_home?}"
release
built=$(readlink "$state/python_env.next") && rm -f "${built%/*}/users/${state##*/}"@*
[[ $state == "$node_folder" ]] || rm -rf "$node_folder" || exit
if [[ -d $state ]]; then
    find "$state" -mindepth 1 -maxdepth 1 ! -name record.json -exec rm -rf {} + &&
        rm -rf "$state" || exit
fi
rmdir "${state%/*}" "${state%/*/*}" "${state%/*/*/*}" "${state%/*/*/*/*}" "$spare_home" 2>/dev/null
exit 0
