# Sets aside the node's own files that a copy from the head, which waits in `stage`, would replace.
# `$state/synced/written` has the facts of all that came this way.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

work=$stage/work list=$state/synced
mkdir -p -- "$work" "$list"
cd -- "$stage/new"
find . -mindepth 1 -print0 | sort -z >"$work/names"
shapes <"$work/names" >"$work/shapes"
sed -z '/^F/!d' "$work/shapes" | names | sums | sort -zm - "$work/shapes" >"$work/facts"
cd -P -- "$root"
real=${PWD%/}
deletable "$work/names" | only_copies "$list" "$work/facts" >"$work/replaced"
set_aside "$work/replaced"
: >>"$list/written"
sort -zuo "$list/written" -- "$list/written" "$work/facts"
