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

is_private() { mkdir -m 700 "$1" 2>/dev/null; [[ -d $1 && -O $1 && ! -L $1 ]]; }
# Sets $private to the folder $1 or, if another user has that name, to one of a random name beside
# it. That name is kept, so that the next start finds the same folder.
make_private() {
    local other=''
    private=$1
    mkdir -p "${1%/*}/" || return
    is_private "$1" && return
    [[ -e $1 || -L $1 ]] || { mkdir -m 700 "$1"; return; }
    read -r other 2>/dev/null <"$_rc_state/temp_name"
    private=${1%/*}/$other
    [[ $other ]] && is_private "$private" && return
    IFS=- read -r other _ _ _ _ </proc/sys/kernel/random/uuid
    printf -v other 'ray-%s%02x' "$other" $((RANDOM % 256))
    private=${1%/*}/$other
    mkdir -m 700 "$private" && echo "$other" >"$_rc_state/temp_name"
}
# The file `temp` lists what `down` removes.
remember() { grep -qsxF -e "$1" "$_rc_state/temp" || echo "$1" >>"$_rc_state/temp"; }
make_parent() { make_private "${usual%/*}" && usual=$private/${usual##*/}; }
make_usual() { make_parent && remember "$usual"; }

path=$usual
if [[ $chosen ]]; then
    path=$chosen
elif [[ $base == /tmp ]]; then
    make_usual || exit
    [[ -L $usual ]] && rm -f "$usual"
    mkdir -p "$usual" || exit
    path=$usual
elif [[ $base/ == /* && $base != *$'\n'* ]] && make_private "$base/$name"; then
    path=$private
    remember "$path" || exit
    # Ray's sockets leave room for 36 bytes, and it splits paths at spaces. A link gets round both.
    # Up to Ray 2.54 workers take the head's path, and could not make one in its job's own TMPDIR.
    if [[ $SLURM_JOB_ID && $variable == TMPDIR ]] ||
        ! (LC_ALL=C; [[ $path =~ ^[A-Za-z0-9_./-]{1,36}$ ]]); then
        make_usual && rm -rf "$usual" && ln -s "$path" "$usual" || exit
        path=$usual
    fi
elif [[ $generated ]]; then
    echo "$variable is $base, but must be the absolute path of a folder that can be written to" >&2
    exit 1
fi

# Points the variable $1 at a link to the folder $2, if that path has more than $3 bytes.
shorten() {
    local LC_ALL=C link
    [[ $2 == /* ]] && ((${#2} > $3)) || return 0
    make_parent || exit
    link=$usual$4
    remember "$link" && mkdir -p "$2" && ln -sfn "$2" "$link" || exit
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
