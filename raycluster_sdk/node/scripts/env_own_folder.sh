# Runs as root in a container. Gives $owner the part of the volume that a build writes to.
: "${state?}" "${node_folder?}" "${owner?}"
envs=$node_folder/python_envs
mkdir -p "$state" "$envs" && chown "$owner" "$node_folder" "$state" || exit
[[ $(stat -c %u:%g "$envs") == "$owner" ]] || chown -R "$owner" "$envs"
