# Records the new stat data of files that were only touched, so that checks need not hash them.
# shellcheck disable=SC2154  # Variables are shared with the caller and the other scripts.

refresh() {
  local held=$1/held new=$2
  cd -- "$folder" 2>/dev/null || return 0
  stamps <"$held/names" | comm -z23 - "$held/stamps" >"$new.moved"
  # Only a stamp that was the same before and after the hashing vouches for a file.
  names <"$new.moved" | matching "$held/facts" | stamps >"$new.after"
  comm -z12 "$new.moved" "$new.after" >"$new.right"
  [[ -s $new.right ]] || return 0
  cp -R -- "$held" "$new"
  # The first stamp of each name.
  sort -zsu -t/ -k2 "$new.right" "$held/stamps" | sort -z >"$new/stamps"
  record "$1" "$new"
}
for_each_mount refresh
