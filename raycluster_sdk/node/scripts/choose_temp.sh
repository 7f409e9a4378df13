# Makes Ray's temp folder. Prints variables to export, `;;`, and the path to give to `ray start`. It
# runs in a subshell of the user's shell, since a start-up file or `activate` may set RAY_TMPDIR or
# TMPDIR.
#   $usual      the path under /tmp
#   $name       the folder's name under one of those variables
#   $chosen     a path that the user chose, which is theirs to look after
#   $generated  empty if the command is the user's own, which need not use the path
# shellcheck disable=SC2154 # login_shell.sh sets $_rc_state
set +euC
: "${usual?}" "${name?}" "${chosen?}" "${generated?}"
variable=RAY_TMPDIR
[[ $RAY_TMPDIR ]] || variable=TMPDIR
base=${!variable:-/tmp}
base=${base%/}

make_private() {
    # shellcheck disable=SC2174 # the parents are not ours
    mkdir -p -m 700 "$1" || return
    [[ -O $1 && ! -L $1 ]] || { echo "$1 is another user's" >&2; return 1; }
}
# The file `temp` lists what `down` removes.
remember() { grep -qsxF -e "$1" "$_rc_state/temp" || echo "$1" >>"$_rc_state/temp"; }
make_usual() { remember "$usual" && make_private "${usual%/*}"; }

path=$usual
if [[ $chosen ]]; then
    path=$chosen
elif [[ $base == /tmp ]]; then
    [[ -L $usual ]] && rm -f "$usual"
    make_usual && mkdir -p "$usual" || exit
elif [[ $base/ == /* && $base != *$'\n'* ]] && make_private "$base/$name"; then
    remember "$base/$name" || exit
    # Ray's sockets leave room for 36 bytes, and it splits paths at spaces. A link gets round both.
    if (LC_ALL=C; [[ $base/$name =~ ^[A-Za-z0-9_./-]{1,36}$ ]]); then
        path=$base/$name
    else
        make_usual && rm -rf "$usual" && ln -s "$base/$name" "$usual" || exit
    fi
elif [[ $generated ]]; then
    echo "$variable is $base, but must be the absolute path of a folder that can be written to" >&2
    exit 1
fi

# Points the variable $1 at a link to the folder $2, if that path has more than $3 bytes.
shorten() {
    local LC_ALL=C link=$usual$4
    [[ $2 == /* ]] && ((${#2} > $3)) || return 0
    remember "$link" && make_private "${usual%/*}" && mkdir -p "$2" && ln -sfn "$2" "$link" || exit
    printf 'export %s=%s\n' "$1" "$link"
}
# The dashboard, like many jobs, uses Python's multiprocessing, whose sockets lie in TMPDIR.
shorten TMPDIR "$TMPDIR" 70 0
# The user's own command may leave it to Ray to choose, which adds /ray.
[[ $generated ]] || shorten RAY_TMPDIR "$base" 32 1

# Its time is that of the latest start.
touch "$_rc_state/temp" || exit
# Where that start's logs may be.
{ echo "$path"; [[ $generated ]] || echo "$base/ray"; } >"$_rc_state/temp_candidates"
echo ";;$path"
