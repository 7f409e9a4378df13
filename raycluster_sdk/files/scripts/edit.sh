# The short form of a sync, for new content in a few files that are as we wrote them. It reads one
# archive and prints `done`. If the node is not as the client thinks, it changes nothing.
#
# Needs `key`, `run`, `size`, the digests `base` and `digest`, and sorted arrays: the names `edited`
# and of their `folders`, and the facts `gone` and `come`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

mount=$ledger/$key held=$ledger/$key/held work=$ledger/work-$run new=$ledger/work-$run/new
if is_newer || ! read_mount "$mount"; then exit 0; fi
trap 'trap "" HUP PIPE TERM; set +e; rm -rf -- "$work" "$real/$run" 2>/dev/null' EXIT
mkdir -- "$work" "$new"
head -c "$size" >"$work/archive"
lock_ledger
says "$held/digest" "$base" && [[ -e $held/ours ]] && is_sound "$held" && enter_real || exit 0
for name in . "${folders[@]}"; do [[ -w $name ]] || exit 0; done
hold .
printf '%s\0' "${edited[@]}" "${folders[@]}" | stamps | comm -z12 - "$held/stamps" >"$work/before"
mapfile -d '' before <"$work/before"
declare -A unmoved=()
for stamp in "${before[@]}"; do unmoved[./${stamp#*/}]=1; done
for name in "${edited[@]}"; do [[ ${unmoved[$name]-} ]] || exit 0; done

: >"$held/digest"
mkdir -m 700 -- "$run"
unpack -C "$run" <"$work/archive"
[[ -f $run/$last_member ]] || fail "the files were cut short"
# This list grows before the files move, so that a sync which is killed disowns nothing.
printf '%s\0' "${come[@]}" | sort -zmu - "$held/facts" >"$work/written"
mv -- "$work/written" "$mount/written"
merge "$run/new" "$real/"
printf '%s\0' "${!unmoved[@]}" | stamps >"$work/after"
comm -z23 "$held/stamps" "$work/before" | sort -zm - "$work/after" >"$new/stamps"
printf '%s\0' "${gone[@]}" | comm -z23 "$mount/written" - | tee -- "$work/written" >"$new/facts"
cp -- "$held"/{names,listing,ours} "$new"
echo "$digest" >"$new/digest"
mv -- "$work/written" "$mount/written"
record "$mount" "$new"
printf 'done'
