# The sending half of a copy between two nodes.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

# Seeing the receiver's stage means that both nodes have the very same files.
if [[ -d $path ]]; then
  cd -- "$path"
  [[ -e $run ]] || list -print0 | pack_listed
else
  [[ -e ${path%/*}/$run ]] || pack_file
fi
