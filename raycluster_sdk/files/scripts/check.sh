# Prints a line of base64 for each mount: its target, its digest, whether changes were `accepted`
# or all files are `ours`, and some files that have drifted, or `touched` if files had to be hashed
# and none has.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

drifted() {
  local moved changed files
  cd -- "$folder" 2>/dev/null || { [[ -e $1/absent ]] || printf '.\0'; return; }
  mapfile -d '' moved < <(stamps <"$1/names" | comm -z13 - "$1/stamps")
  ((${#moved[@]})) || return 0
  files=$(printf '%s\0' "${moved[@]}" | without_folders | head -c 1)
  mapfile -d '' moved < <(printf '%s\0' "${moved[@]}" | names)
  mapfile -d '' changed < <(printf '%s\0' "${moved[@]}" | matching "$1/facts" |
    comm -z13 - <(printf '%s\0' "${moved[@]}") | head -zn 10)
  if ((${#changed[@]})); then
    printf '%s\0' "${changed[@]}"
  elif [[ $files ]]; then
    printf 'touched\0'
  fi
}
if is_newer; then echo newer; else
  for mount in "$ledger"/mount-*; do
    read_mount "$mount" || continue
    digest=
    if is_sound "$mount/held"; then read -r digest <"$mount/held/digest"; fi
    mark=
    [[ -e $mount/held/listing ]] || mark=accepted
    [[ ! -e $mount/held/ours ]] || mark=ours
    { printf '%s\0' "$target" "$digest" "$mark"; [[ -z $digest ]] || drifted "$mount/held"; } |
      base64 -w0
    echo
  done 2>/dev/null
fi
