# For env_build.sh: installs the pinned $requirements, with the array $flags for uv.
: "${uv?}" "${env?}" "${requirements?}"
declare -a flags
install() {
    printf '%s\n' "$requirements" |
        "$uv" pip install --python "$env/bin/python" --no-deps -r - "${flags[@]}" "$@"
}
