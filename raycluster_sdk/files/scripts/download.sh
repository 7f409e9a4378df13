# Prints a letter for the kind of `path`, a listing if `ask` is set, and then the archive.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

if [[ -f $path ]]; then
  printf f
  pack_file
elif [[ -d $path ]]; then
  cd -- "$path"
  if [[ $ask ]]; then
    printf l
    list -printf '%y%p\0'
    printf 'end\0'
    pack_listed
  else
    printf d
    list -print0 | pack_listed
  fi
elif [[ -e $path ]]; then fail "$path is neither a file nor a folder"
else
  stat -L -- "$path" >/dev/null || :
  fail "$path does not exist, or is closed to this user. Check the path and the node."
fi
