# Changing the ledger. Follows ledger.sh.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

lock_ledger() {
  exec 9>>"$ledger/lock"
  # Any other failure means that this file system has no locks.
  flock -w 600 -E 99 9 2>/dev/null || (($? != 99)) ||
    { echo "an earlier copy on this node still holds $ledger/lock" >&2; exit 1; }
}
# Makes folder $2 what the mount $1 holds. Cut in the middle, the mount is unfinished.
record() {
  (checksum "$2") >"$2/sum"
  [[ ! -e $1/held ]] || mv -T -- "$1/held" "$2.old"
  mv -T -- "$2" "$1/held"
}
# Each replaces list $1 in one rename.
keep_only() {
  [[ -s $1 ]] || return 0
  sort -zu -- "$1" | comm -z12 - "$2" >"$work/list"
  mv -- "$work/list" "$1"
}
add_to() {
  [[ -s $2 ]] || return 0
  : >>"$1"
  sort -zu -- "$1" "$2" >"$work/list"
  mv -- "$work/list" "$1"
}
# Calls function $1 with each mount whose record is sound, and a path for its new record.
for_each_mount() {
  if is_newer; then return; fi
  lock_ledger
  work=$(mktemp -d "$ledger/work-XXXXXXXX")
  trap 'rm -rf -- "$work"' EXIT
  for mount in "$ledger"/mount-*; do
    if read_mount "$mount" && is_sound "$mount/held"; then "$1" "$mount" "$work/${mount##*/}"; fi
  done
}
