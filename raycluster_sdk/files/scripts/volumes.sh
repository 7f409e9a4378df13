# Tells what a node's volumes hold that we did not put there, and deletes their secret files. With
# `prune`, it deletes our other copies too. Volume N is at `$volumes/N`, and was at `paths[N]` in the
# node's container. `homes` has the volume, if any, for each folder that waits in the state volume.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.
# shellcheck disable=SC2015  # The last part is for any of the tests before it.

for name in kept ray_results; do
  [[ -d $state/$name && $(find "$state/$name" ! -type d -print -quit) ]] || continue
  if [[ -z ${homes[$name]-} ]]; then printf '%s\0' "$name" | say waiting; continue; fi
  cp -a --backup=numbered -- "$state/$name/." "$volumes/${homes[$name]}"
  rm -rf -- "${state:?}/$name"
done
rm -f -- "$state/token"
work=$(mktemp -d 2>/dev/null || mktemp -d -p /dev/shm)

# Prints the names, from the top of volume $1, that are as we left them.
our_copies() {
  local mount inside name
  for mount in "$ledger"/mount-*; do
    ! is_newer && read_mount "$mount" && [[ ${paths[$1]} && $folder/ == "${paths[$1]}"/* ]] ||
      continue
    inside=${folder#"${paths[$1]}"}
    real=$volumes/$1$inside
    enter_real && is_same_folder "$mount" || continue
    secret_names "$mount" >"$work/secrets"
    deletable "$work/secrets" | xargs -0r rm -f -- || :
    find_leaving "$mount" /dev/null
    while IFS= read -rd '' name; do printf '.%s\0' "$inside${name#.}"; done <"$work/doomed"
  done
}

for n in "${!paths[@]}"; do
  our_copies "$n" | sort -zu >"$work/copies"
  cd -- "$volumes/$n"
  # Python leaves its bytecode beside any module that a job imports.
  find . -name "$partial*" -prune -o \( -type f -o -type l \) ! -path '*/__pycache__/*.pyc' -print0 |
    sort -z | comm -z23 - "$work/copies" >"$work/others"
  if [[ $prune && -s $work/others ]]; then
    # Folders that hold other files stay.
    sort -zr "$work/copies" | xargs -0r rm -df -- 2>/dev/null || :
  fi
  measure "$work/others" | say volume
done
