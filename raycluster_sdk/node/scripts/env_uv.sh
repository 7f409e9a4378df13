# Begins each script of a build, in the user's login shell. Enters $root, the folder of the cluster's
# environments, and sets $uv to the node's own uv or else to $own_uv. If there is none that is
# newer than $too_old, it prints `found no_uv` and ends. In a container, $in_container is the
# state volume's path.
\unalias -a
set +euCf
: "${_rc_state?}" "${own_uv?}" "${in_container?}" "${too_old?}"
can_write() { command mkdir -p "$1" 2>/dev/null && [[ -w $1 ]]; }
cluster=${_rc_state%/*}
own_home=${cluster%/.local/state/raycluster_sdk/*}
below=raycluster_sdk/python_envs/${cluster##*/}
usual=$own_home/.local/share/$below
[[ $in_container ]] && usual=$in_container/python_envs
root=$usual
if [[ $XDG_DATA_HOME == /* && ! $in_container ]]; then
    root=${XDG_DATA_HOME%/}/$below
    # Many start-up files only spell out the default.
    [[ $root == "${HOME%/}"/* ]] && ! can_write "$root" && root=$usual
fi
if ! can_write "$root"; then
    echo "Cannot write to $root. Set XDG_DATA_HOME in \`env\` to a folder with room." >&2
    exit 1
fi
builtin cd "$root" || exit
# A job under `uv run` that has no working_dir uploads the home, but for what git would ignore.
[[ -e .gitignore ]] || echo '*' >.gitignore
printf '\nfound root %s\n' "$root"
for uv in "$(type -P uv)" "$root/$own_uv" ''; do
    said=$("$uv" --version 2>/dev/null) && ! [[ $said =~ $too_old ]] && break
done
[[ $uv ]] || { echo "found no_uv"; exit 0; }
export UV_PYTHON_INSTALL_BIN=0 UV_NO_PROGRESS=1
cache=$("$uv" cache dir 2>/dev/null)
if [[ $in_container ]]; then
    # Only the volume outlives the container that builds.
    [[ $UV_CACHE_DIR || $XDG_CACHE_HOME == /* ]] || export UV_CACHE_DIR=$root/cache
    export UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$root/pythons}
elif [[ $cache == "${HOME%/}/.cache/uv" && ! -w $cache && $root != "${HOME%/}"/* ]]; then
    # A home with no room for environments has none for the cache.
    export UV_CACHE_DIR=$root/cache
fi
