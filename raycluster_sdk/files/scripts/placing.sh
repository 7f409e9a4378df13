# Files are unpacked into a stage inside their target and then renamed, so none is ever seen half
# written, and a transfer that fails leaves the old ones. Needs `owner`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

stages=() unlocked=() unlocked_modes=()
trap 'trap "" HUP PIPE TERM; set +e; drop_stages 2>/dev/null' EXIT
trap 'exit 1' HUP PIPE TERM

is_folder() { [[ -d $1 && ! -L $1 ]]; }

# Opens a read-only folder of ours until `relock`.
unlock() {
  [[ -O $1 ]] && ! [[ -w $1 && -x $1 ]] || return 0
  unlocked_modes+=("$(stat -Lc %a -- "$1")") unlocked+=("$1")
  chmod u+rwx -- "$1"
}
relock() {
  local i
  for ((i = ${#unlocked[@]} - 1; i >= 0; i--)); do
    [[ ! -d ${unlocked[i]} ]] || chmod "${unlocked_modes[i]}" -- "${unlocked[i]}"
  done
  unlocked=() unlocked_modes=()
}

# Takes turns with other nodes that share a folder, where its file system has locks for folders.
hold() { { exec 8<"$1" && flock -w 120 8; } 2>/dev/null || :; }
release() { relock; exec 8<&-; }

# make_folder PATH [MODE]. A read-only parent is opened only if `nested` says that it is ours.
make_folder() {
  [[ ! -d $1 ]] || return 0
  local parent=${1%/*}
  make_folder "${parent:=/}"
  [[ -z ${nested-} ]] || unlock "$parent"
  mkdir -p ${2:+-m "$2"} -- "$1"
  [[ -z $owner ]] || chown -- "$owner" "$1"
}

# Sets `root`, the folder that receives, and `name`: a single file's name there, else empty.
# locate TARGET FILE_NAME INTO
locate() {
  root=$1 name=$2
  if [[ $name && ! $3 && ! -d $root ]]; then name=${1##*/} root=${1%/*}; fi
  root=${root:-/}
}

make_stage() {
  stages+=("$1")
  mkdir -m 700 -- "$1" "$1/new"
}
drop_stages() {
  local stage
  for stage in "${stages[@]}"; do
    [[ -d $stage ]] || continue
    unlock "${stage%/*}/"
    rm -rf -- "$stage" 2>/dev/null || { chmod -R u+rwx -- "$stage" && rm -rf -- "$stage"; }
  done
  stages=()
  relock
}

unpack() {
  local ownership=--no-same-owner
  [[ -z $owner ]] || ownership=--same-owner
  tar -xpf - -b 256 --numeric-owner "$ownership" --warning=no-timestamp "$@"
}

# Moves what folder $1 holds into folder $2. Whole new folders take one rename.
merge() {
  local path there batch tries
  unlock "$2"
  # Another host may make the same folder between our look and our move.
  for tries in 2 1 0; do
    batch=()
    for path in "$1"/*; do
      there=$2/${path##*/}
      if [[ -d $there && ! -L $there ]]; then
        if is_folder "$path"; then merge "$path" "$there"; continue; fi
        find "$there" -depth -type d -empty -delete 2>/dev/null || :
        [[ ! -d $there ]] || fail "$there is to become a file, but is a folder with files that \
were not copied there. Move them away and try again."
      elif [[ -d $path && ! -L $path ]] && [[ -e $there || -L $there ]]; then
        rm -f -- "$there" 2>/dev/null || :
      fi
      batch+=("$path")
    done
    ((${#batch[@]})) || return 0
    if ((tries)); then
      printf '%s\0' "${batch[@]}" | xargs -0 mv -f -t "$2" -- 2>/dev/null && return
    else
      printf '%s\0' "${batch[@]}" | xargs -0 mv -f -t "$2" --
    fi
  done
}

# Sets the modes and times of a stage's folders aside, so that read-only ones can be moved.
open_stage() {
  find "$1/new" -mindepth 1 -type d -printf './%P\0' |
    tar -cf "$1/folders" -C "$1/new" --numeric-owner --no-recursion --null -T -
  find "$1/new" -type d ! -perm -700 -exec chmod u+rwx {} +
}
# place STAGE ROOT
place() {
  merge "$1/new" "$2"
  relock
  unpack -C "$2" <"$1/folders"
}
