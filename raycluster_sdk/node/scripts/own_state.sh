# Runs as root in a container. Gives $owner the state volume, but for what another side runs with.
: "${state?}" "${node_folder?}" "${side_b?}" "${owner?}"
if [[ $state == "$side_b" && -e $node_folder/temp ]]; then
    chown -R "$owner" "$state" && chmod a+x "$node_folder"
else
    find "$node_folder" -path "$side_b" ! -path "$state" -prune -o -exec chown -h "$owner" {} +
fi
