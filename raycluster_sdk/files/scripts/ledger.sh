# Reading a node's ledger of mounts, which ledger.py describes. Needs `state` and `format`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

export LC_ALL=C
unset CDPATH POSIXLY_CORRECT
ledger=$state/files

is_newer() {
  local found=
  { read -r found <"$ledger/format"; } 2>/dev/null || :
  [[ $found =~ ^[1-9][0-9]{0,8}$ ]] && ((found > format))
}
read_mount() {
  { IFS= read -rd '' target && IFS= read -rd '' folder && IFS= read -rd '' real; } \
    2>/dev/null <"$1/mount"
}
is_recorded_at() { local target folder real; read_mount "$1" && [[ $real == "$2" ]]; }
enter_real() { cd -P -- "$real/" 2>/dev/null && [[ ${PWD%/} == "$real" ]]; }
says() { local line; { read -r line <"$1"; } 2>/dev/null && [[ $line == "$2" ]]; }
checksum() { cd -- "$1" && exec cksum names facts stamps; }
is_sound() {
  local sum=
  { read -rd '' sum <"$1/sum" || :; [[ $sum && $(checksum "$1") == "$sum" ]]; } 2>/dev/null
}

# These filters take names in the current folder. Missing files are left out.
names() { sed -z 's|^[^/]*|.|; s|//.*||' | sort -zu; }
# Under pipefail, `missing` then says whether any was left out.
stamps() {
  missing=
  xargs -0r stat --printf '%u:%g %f %i %.9Z %Y %s %n\0' 2>/dev/null | sort -z ||
    { ((!PIPESTATUS[1])) && missing=1; }
}
# Drops the stamps of folders, whose modes start with 4.
without_folders() { sed -z '/^[^ ]* 4... /d'; }
shapes() {
  xargs -0r sh -c 'exec find "$@" -maxdepth 0 -type f -printf "F%m %s %p\0" \
    -o -type d -printf "D%m %p\0" -o -printf "L %p//%l\0"' find 2>/dev/null |
    sort -z || ((!PIPESTATUS[1]))
}
sums() {
  { xargs -0r sha256sum 2>/dev/null || :; } | tr '\n' '\0' |
    sed -z '/^\\/ { s///; s|\\\\|//b|g; s|\\n|\n|g; s|\\r|\r|g; s|//b|\\|g; }' | sort -z
}
# Passes the names that agree with the facts in $1. Only files of the right size are read.
matching() {
  local alike
  mapfile -d '' alike < <(shapes | comm -z12 - "$1")
  ((${#alike[@]})) || return 0
  {
    printf '%s\0' "${alike[@]}" | sed -z '/^F/d'
    printf '%s\0' "${alike[@]}" | sed -z '/^F/!d' | names | sums | comm -z12 - "$1"
  } | names
}
