# Builds the environment $name unless it is ready, makes it the node's next one, and deletes old
# ones. The arguments are flags for uv. Needs env_uv.sh.
: "${_rc_state?}" "${root?}" "${uv?}" "${own_uv?}" "${name?}" "${python?}" "${requirements?}"
: "${links?}" "${wheels?}" "${needs_dashboard?}"
trap 'rm -rf "$wheels"; rmdir wheels 2>/dev/null' EXIT
# Hosts that share a home take turns, and all but the first find the work done.
exec 8>>lock && flock 8 || exit
if [[ ! -e $name/ready || ! -x $name/bin/python || ! -x $name/bin/ray ]]; then
    rm -rf "$name"
    if [[ $links ]]; then export UV_FIND_LINKS=$links; else unset UV_FIND_LINKS; fi
    {
        "$uv" venv --quiet --no-project --python "$python" "$root/$name" &&
            printf '%s\n' "$requirements" |
            "$uv" pip install --python "$root/$name/bin/python" --no-deps -r - "$@" &&
            "$name/bin/python" -I -c 'import ray'
    } >&2 8>&- || { rm -rf "$name"; exit 1; }
fi
touch "$name/ready" || exit
if [[ $needs_dashboard ]] && ! "$name/bin/python" -I -c '
import importlib.util, sys
sys.exit(importlib.util.find_spec("aiohttp_cors") is None)'; then
    echo "The environment has Ray without its dashboard. Depend on ray[default]." >&2
    exit 1
fi
ln -sfn "$root/$name" "$_rc_state/python_env.next" || exit

# What any node uses or is about to use stays, and so does the last used of the rest.
spare=1
# shellcheck disable=SC2045 # our own names, by age
for marker in $(command ls -t env-*/ready); do
    for link in "${_rc_state%/*}"/*/python_env{,.next,.started}; do
        [[ $link -ef ${marker%/*} ]] && continue 2
    done
    ((spare-- > 0)) || rm -f "$marker"
done
for folder in env-*; do [[ -e $folder/ready ]] || rm -rf "$folder"; done
for program in "${own_uv%-*}"-*; do [[ $program == "$own_uv" ]] || rm -f "$program"; done
exit 0
