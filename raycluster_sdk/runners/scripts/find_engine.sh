# Finds the engine's socket as the login's own `docker` or `podman` would.
# The argument is docker or podman.
folder=${DOCKER_CONFIG:-$HOME/.docker} run=${XDG_RUNTIME_DIR:-/run/user/$UID} url=$DOCKER_HOST
if [ "$1" = podman ]; then
    [[ $url = *podman* ]] || url=
    url=${CONTAINER_HOST:-$url}
    set -- "$run/podman/podman.sock" /run/podman/podman.sock
else
    if [ -z "$url" ] && { [ "$DOCKER_CONTEXT" ] || grep -qs currentContext "$folder/config.json"; }
    then
        url=$(command docker context inspect --format '{{.Endpoints.docker.Host}}')
    fi
    set -- "$run/docker.sock" /var/run/docker.sock "$HOME/.docker/run/docker.sock"
fi
[[ $url = unix://* ]] && set -- "${url#unix://}"
state=missing found=$1
for path; do
    if [ -S "$path" ] && [ -w "$path" ]; then state=open found=$path; break; fi
    if [ -S "$path" ]; then state=closed found=$path; fi
done
printf '%s\0' "$url" "$DOCKER_TLS_VERIFY" "$state" "$found" "$*" "$folder" "$(id -un)"
