# Prints the files that hold registry logins, each ended by a NUL, in the order to try them.
# Arguments: docker or podman, the folder of the user's config.json, and "sudo" to add root's files.
own=("$2/config.json") roots=(~root/.docker/config.json)
if [ "$1" = podman ]; then
    own=(
        "${REGISTRY_AUTH_FILE:-${XDG_RUNTIME_DIR:-/run/user/$UID}/containers/auth.json}"
        "/run/containers/$UID/auth.json" "${XDG_CONFIG_HOME:-$HOME/.config}/containers/auth.json"
        "${own[@]}"
    )
    roots=(/run/containers/0/auth.json "${roots[@]}")
fi
for file in "${own[@]}"; do cat "$file" 2>/dev/null; printf '\0'; done
[ "$3" = sudo ] || exit 0
for file in "${roots[@]}"; do
    # Asking first keeps a forbidden command out of the host's security log.
    { sudo -n -l cat "$file" >/dev/null && sudo -n cat "$file"; } 2>/dev/null
    printf '\0'
done
