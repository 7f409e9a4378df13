# Builds or mends the environment $env, makes it the node's next one, and deletes old ones. Needs
# env_uv.sh, env_whole.sh and env_tools.sh, and `install`, a function that takes more flags for uv.
#   $incoming   what the caller has sent for this build
#   $editables  an array: each folder below `project` that stands for a mount, and that mount
: "${_rc_state?}" "${root?}" "${uv?}" "${own_uv?}" "${env?}" "${python?}" "${incoming?}"
: "${needs_dashboard?}"
declare -a editables
trap 'rm -rf "$incoming"; rmdir "${incoming%/*}" 2>/dev/null' EXIT

# Prints the flags that have uv install anew each package that has lost files.
damaged() {
    "$python" -I - "$env"/lib/python*/site-packages <<'END'
import csv, pathlib, sys

site = pathlib.Path(sys.argv[1])
for info in site.glob("*.dist-info"):
    record = info / "RECORD"
    rows = list(csv.reader(record.read_text("utf-8").splitlines())) if record.exists() else []
    if not rows or not all((site / x[0]).exists() for x in rows if x and x[0][-4:] != ".pyc"):
        print("--reinstall-package=" + info.name.partition("-")[0])
END
}

# Only links to the mounts stay of the project, and what its build has generated beside the code.
link_editables() {
    local i place target link
    [[ -d $env/project ]] || return 0
    rm -rf "$env/built" && mv "$env/project" "$env/built" || return
    for ((i = 0; i < ${#editables[@]}; i += 2)); do
        place=${editables[i]} target=${editables[i + 1]/#\~/${HOME%/}}
        link=$env/project/$place
        mkdir -p "${link%/*}" && ln -sn "$target" "$link" || return
        [[ $1 == failed ]] && continue
        # shellcheck disable=SC2016 # for the inner shell
        (builtin cd "$env/built/$place" && find . \( -name __pycache__ -o -name '*.egg-info' \) \
            -prune -o ! -type d -cnewer "$env/built/.sent" -print0 |
            xargs -0r sh -c 'mkdir -p "$0" && cp -a --parents -t "$0" "$@"' \
                "$env/generated/${target##*/}") || return
        [[ ! -d $env/generated/${target##*/} ]] ||
            ln -sfn "$target" "$env/generated/${target##*/}.target" || return
    done
    rm -rf "$env/built"
}

build() {
    local again=()
    [[ -x $env/bin/python ]] ||
        "$uv" venv --quiet --no-project --no-config --allow-existing --python "$python" "$env" ||
        return
    mapfile -t again < <(damaged)
    if [[ -d $incoming/project ]]; then
        rm -rf "$env/project" && mv "$incoming/project" "$env/project" || return
        touch "$env/project/.sent" && sleep 0.02
    fi
    (install "${again[@]}") || { link_editables failed; return 1; }
    "$env/bin/python" -I -c 'import ray' || { link_editables failed; return 1; }
    link_editables built
}

list_parts() {
    local part
    builtin cd "$env" || return
    shopt -s nullglob
    for part in lib/python*/site-packages/*; do
        if [[ -e $part/__init__.py ]]; then
            echo "$part/__init__.py"
        elif [[ -d $part && $part != *.dist-info ]]; then
            printf '%s\n' "$part"/*
        else
            echo "$part"
        fi
    done | command grep -v __pycache__
}

for ((i = 1; i < ${#editables[@]}; i += 2)); do
    target=${editables[i]/#\~/${HOME%/}}
    [[ $in_container ]] || can_write "${target%/*}" || {
        echo "Cannot write to $target. Set XDG_DATA_HOME in \`env\` to a folder with room." >&2
        exit 1
    }
done
# Hosts that share a home take turns, and all but the first find the work done.
exec 8>>lock && flock 8 || exit
if ! _rc_env_is_whole "$env"; then
    # One that was whole is mended where it is, since Ray may run from it.
    [[ -e $env/ready ]] || rm -rf "$env"
    build >&2 8>&- || { [[ -e $env/ready ]] || rm -rf "$env"; exit 1; }
    [[ ! -e $env/ready ]] || : >"$env/ready"
fi
add_tools >&2 || exit
if [[ ! -s $env/ready ]]; then
    (list_parts) >"$env/parts" && mv -f "$env/parts" "$env/ready" || exit
fi
touch "$env/ready" || exit
if [[ $needs_dashboard ]] && ! "$env/bin/python" -I -c '
import importlib.util, sys
sys.exit(importlib.util.find_spec("aiohttp_cors") is None)'; then
    echo "The environment has Ray without its dashboard. Depend on ray[default]." >&2
    exit 1
fi
ln -sfn "$env" "$_rc_state/python_env.next" || exit

# Hosts may share this folder without seeing each other's own.
mkdir -p users || exit
for link in "$_rc_state"/python_env{,.next,.started}; do
    [[ ! -L $link ]] || ln -sfn "$(readlink "$link")" "users/${_rc_state##*/}@${link##*/}" || exit
done
# What any node uses or is about to use stays, and so does the last used of the rest.
spare=1
# shellcheck disable=SC2045 # our own names, by age
for marker in $(command ls -t env-*/ready 2>/dev/null); do
    for link in "${_rc_state%/*}"/*/python_env{,.next,.started} users/*; do
        [[ $link -ef ${marker%/*} ]] && continue 2
    done
    ((spare-- > 0)) || rm -f "$marker"
done
for folder in env-*; do [[ -e $folder/ready ]] || rm -rf "$folder"; done
for program in "${own_uv%-*}"-*; do [[ $program == "$own_uv" ]] || rm -f "$program"; done
exit 0
