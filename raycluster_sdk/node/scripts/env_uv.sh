# Begins each script of a build, in the user's login shell. Enters $root, and sets $uv to the node's
# own uv or else to $own_uv. If there is none, it prints `found no_uv` and ends.
\unalias -a
set +euC
: "${root?}" "${own_uv?}" "${in_container?}"
builtin cd "$root" || exit
echo
for uv in "$(type -P uv)" "$root/$own_uv" ''; do "$uv" --version &>/dev/null && break; done
[[ $uv ]] || { echo "found no_uv"; exit 0; }
export UV_PYTHON_INSTALL_BIN=0 UV_NO_PROGRESS=1
if [[ $in_container ]]; then
    # Only the volume outlives the container that builds.
    export UV_CACHE_DIR=${UV_CACHE_DIR:-$root/cache}
    export UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$root/pythons}
fi
