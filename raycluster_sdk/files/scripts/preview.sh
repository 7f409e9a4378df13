# Says what a sync would do, and changes nothing. It reads each mount's lists, and prints lines of a
# kind, a mount's number or key, and records in base64. Needs `count`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

if is_newer; then echo newer; exit; fi
work=$(mktemp -d 2>/dev/null || mktemp -d -p /dev/shm)
trap 'rm -rf -- "$work"' EXIT
mkdir -- "$work/empty"
# For each mount that stays in its folder, the list of its names, unless they stay too.
declare -A staying=()
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  if [[ $settled ]]; then staying[$mount]=; continue; fi
  read_lists
  locate "$path" "$file" "$into"
  [[ -z $name ]] || describe_file
  if cd -P -- "$root" 2>/dev/null; then here=${PWD%/}; else here=$root; cd -- "$work/empty"; fi
  if read_mount "$mount" && [[ $folder == "$root" && $real == "$here" ]]; then
    staying[$mount]=$new/names
    # With the names of the last finished sync, nothing leaves.
    listing=$(sha256sum <"$new/names")
    if [[ -s $mount/held/digest ]] && says "$mount/held/listing" "${listing%% *}"; then
      : >"$new.same-names"
      staying[$mount]=
    fi
  else
    mount=$work/$key
  fi
  printf '%s\0' "$here" | say folder "$n"
  compare | say answer "$n"
  sort -zu "$new.needed" | only_copies "$mount" "$new/facts" | say theirs "$n"
done
for mount in "$ledger"/mount-*; do
  [[ ${staying[$mount]-none} ]] || continue
  read_mount "$mount" || continue
  find_leaving "$mount" "${staying[$mount]-/dev/null}"
  [[ -s $work/leaving ]] || continue
  key=${mount##*/}
  printf '%s\0' "$target" "$real" | say leaving "$key"
  stamps <"$work/leaving" | without_folders | names | say present "$key"
  say doomed "$key" <"$work/doomed"
done
