# For env_build.sh: installs the project at $folder in the copy, with the array $flags for uv.
: "${uv?}" "${env?}" "${folder?}"
declare -a flags
install() {
    builtin cd "$env/project/$folder" || return
    unset UV_WORKING_DIR
    UV_PROJECT_ENVIRONMENT=$env VIRTUAL_ENV=$env "$uv" sync --frozen --inexact --project "$PWD" \
        --python "$env/bin/python" "${flags[@]}" "$@"
}
