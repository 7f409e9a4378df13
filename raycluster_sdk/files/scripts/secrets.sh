# The secret files among a node's mounts. Follows ledger.sh. Needs `secret_sums`: by target, the
# hashes of the config's secret files, which an earlier release wrote without listing them.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2015  # The last part is for any of the tests before it.

# Prints their names for mount $1, which has been read.
secret_names() {
  local sum
  {
    cat -- "$1/secrets" || :
    for sum in ${secret_sums[$target]-}; do
      sed -zn "s/^$sum  //p" -- "$1/written" "$1/held/facts" || :
    done
  } 2>/dev/null | sort -zu
}

# Whether another node has name $1 of the current folder mounted: one that shares this home, or
# that is on this host.
is_shared() {
  local other
  [[ $(stat -c %d .) == "$(stat -Lc %d -- "$state")" ]] || return 1
  for other in "${state%/*/*}"/*/*/files/mount-*; do
    [[ $other != "$ledger"/* && ! -e ${other%/*}/leaving ]] || continue
    is_recorded_at "$other" "${PWD%/}" && [[ -e $other/held/names ]] || continue
    [[ -z $(printf '%s\0' "$1" | comm -z12 - "$other/held/names" | tr '\0' x) ]] || return 0
  done
  return 1
}

# Deletes them from a host whose node goes. It needs no room on the disk.
delete_secrets() {
  local mount name
  # Of several nodes that go at once, the last to say so sees that nobody stays.
  { : >"$ledger/leaving"; } 2>/dev/null || :
  for mount in "$ledger"/mount-*; do
    read_mount "$mount" && enter_real || continue
    while IFS= read -rd '' name; do
      [[ ! -f $name ]] || is_shared "$name" || rm -f -- "$name"
    done < <(secret_names "$mount")
  done
}
