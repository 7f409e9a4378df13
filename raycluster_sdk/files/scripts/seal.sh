# Accepts the mounted files as they are now, so that what a setup command did is not drift.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

seal() {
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
  {
    while IFS= read -rd '' fact; do
      name=./${fact#*/}
      [[ ${moved[${name%%//*}]-} ]] || printf '%s\0' "$fact"
    done <"$held/facts"
    cat -- "$new.shapes"
    sed -z '/^F/!d' "$new.shapes" | names | sums
  } | sort -z >"$new/facts"
  cp -- "$held/digest" "$new/digest"
  record "$1" "$new"
}
for_each_mount seal
