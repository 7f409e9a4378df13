# Gives a parcel from the depot to `take`, and prints `taken` if it was whole and right. Otherwise
# `undo` removes what came. The program `peer` gets the rest of the input.
# shellcheck disable=SC2154  # Variables are shared with the caller and the other scripts.

trial=
# tar stops reading at the end of the archive, and its sender must not die of that.
if python=$(type -P python3 || type -P python || { echo "there is no python3" >&2; false; }) &&
  trial=$(mktemp) &&
  "$python" -I -S -c "$peer" fetch | inflate "$trial" 7>/dev/null |
  { take && cat; } >/dev/null; then
  rm -f -- "$trial"
  printf taken
else
  [[ -z $trial ]] || rm -f -- "$trial"
  undo
fi
