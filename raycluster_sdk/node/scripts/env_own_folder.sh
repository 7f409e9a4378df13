# Runs as root in a container. Gives $owner the part of the volume that a build writes to.
: "${state?}" "${owner?}"
mkdir -p "$state/python_envs" && chown "$owner" "$state" || exit
[[ $(stat -c %u:%g "$state/python_envs") == "$owner" ]] || chown -R "$owner" "$state/python_envs"
