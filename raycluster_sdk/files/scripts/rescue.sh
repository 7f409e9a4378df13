# Runs in a container that is about to be deleted. It copies to the state volume what would go with
# it: Ray's `results` if they have no volume, and mounted single files that a job has changed.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2015  # The last part is for any of the tests before it.

if [[ -d $results ]] && ! is_lasting "$results" && [[ $(ls -A -- "$results") ]]; then
  mkdir -p -- "$state/ray_results"
  cp -ax --remove-destination -- "$results/." "$state/ray_results"
fi
work=
trap '[[ -z $work ]] || rm -rf -- "$work"' EXIT
for mount in "$ledger"/mount-*; do
  read_mount "$mount" && [[ -e $mount/held/names ]] && ! is_lasting "$real/" && enter_real ||
    continue
  [[ $work ]] || work=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
  facts=/dev/null
  [[ ! -e $mount/held/listing ]] || facts=$mount/held/facts
  only_copies "$mount" "$facts" <"$mount/held/names" >"$work/changed"
  set_aside "$work/changed"
done
[[ -e $kept || -e $state/ray_results ]] || say plain </dev/null
