# Accepts the mounted files as they are now, so that what the user's commands did is not drift.
# With `as_ours`, those files also count as written by us, and may be overwritten or deleted.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

accept() {
  local held=$1/held new=$2 name fact
  local -A moved=()
  mkdir -- "$new"
  if cd -- "$folder" 2>/dev/null; then stamps <"$held/names"; else : >"$new/absent"; fi \
    >"$new/stamps"
  comm -z23 "$held/stamps" "$new/stamps" | names >"$new.moved"
  [[ -s $new.moved || -e $new/absent ]] || return 0
  while IFS= read -rd '' name; do moved[$name]=1; done <"$new.moved"
  names <"$new/stamps" >"$new/names"
  comm -z12 "$new.moved" "$new/names" | shapes >"$new.shapes"
  { cat -- "$new.shapes"; sed -z '/^F/!d' "$new.shapes" | names | sums; } >"$new.changed"
  {
    while IFS= read -rd '' fact; do
      name=./${fact#*/}
      [[ ${moved[${name%%//*}]-} ]] || printf '%s\0' "$fact"
    done <"$held/facts"
    cat -- "$new.changed"
  } | sort -z >"$new/facts"
  [[ -z $as_ours ]] || add_to "$1/written" "$new.changed"
  cp -- "$held/digest" "$new/digest"
  record "$1" "$new"
}
for_each_mount accept
