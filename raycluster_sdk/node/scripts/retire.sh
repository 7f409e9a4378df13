# Removes one side's files, the record last. Side a's folder stays, with what the sides share.
: "${state?}" "${node_folder?}"
[[ -d $state ]] || exit 0
built=$(readlink "$state/python_env.next") && rm -f "${built%/*}/users/${state##*/}"@*
cd "$state" || exit
if [[ $state == "$node_folder" ]]; then
    rm -rf applied bin command_sessions environment gcs hook logs python_env python_env.* quiet \
        ray_sessions running saved_files* serve.json services started suspects temp temp_* token &&
        rm -f dies_with_login used record.json
else
    find . -mindepth 1 -maxdepth 1 ! -name record.json -exec rm -rf {} + && rm -rf "$state"
fi
