# Moving files that may be the only copy out of harm's way. Needs `kept`, the node's folder for
# them, and `round`, a new name in it. Follows comparing.sh.
# shellcheck disable=SC2154  # Variables are shared with the caller and the other scripts.

# Prints a line with the bytes, the count and the first names of the files that list $1 names.
measure() {
  xargs -0r stat --printf '%s\n' -- <"$1" 2>/dev/null | {
    local size total=0
    while read -r size; do total=$((total + size)); done
    printf '%s\0' "$total" "$(tr -dc '\0' <"$1" | wc -c)"
  } || :
  head -zn 10 -- "$1"
}
bytes_in() { local size _; read -r size _ < <(du -sb -- "$1" 2>/dev/null) || :; echo "${size:-0}"; }

# Keeps the files of the current folder that list $1 names, under their whole paths or below $2.
# They also stay where they are, so that a job finds a file under each name at every moment.
set_aside() {
  [[ -s $1 ]] || return 0
  local there=$kept/$round${2:-${PWD%/}} held free
  (umask 077 && mkdir -p -- "$kept")
  held=$(bytes_in "$kept") free=$(($(stat -fc '%a * %S' -- "$kept")))
  ((held <= free)) || fail "Files that were set aside earlier take more room in $kept \
($((held / 1000000)) MB) than the disk has left, so nothing more is overwritten in $target. \
Fetch or delete them, and have jobs write to new files in a mount or in ~/ray_results."
  mkdir -p -- "$there"
  # A link takes no room, and still gets what a job writes through a file that it has open.
  xargs -0 cp -alf --parents -t "$there" -- <"$1" 2>/dev/null ||
    xargs -0 cp -a --remove-destination --parents -t "$there" -- <"$1" ||
    { rm -rf -- "$there"; fail "Files in $target that we did not write could not be set aside."; }
  find "$there" -type d ! -perm -700 -exec chmod u+rwx {} +
  [[ -z $owner ]] || find "$kept" -type d -exec chown -- "$owner" {} +
  { printf '%s\0' "$target" "$there" "$(bytes_in "$kept")"; measure "$1"; } | say kept
}
