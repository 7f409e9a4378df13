# Queues the script $job with the arguments "$@", and notes it for $node. Needs login.sh.
: "${job?}" "${node?}" "${notes?}" "${facts?}"
# Another node's release may take away the empty folders in between.
mkdir -p "$notes" 2>/dev/null || mkdir -p "$notes" || exit
rm -f "$notes/$node".{log,released} "$notes/down"
said=$(sbatch "$@" <<<"$job") || exit
# The last line is ID or ID;CLUSTER. A site's filter may print before it.
mkdir -p "$notes" && echo "${said##*$'\n'} $facts" >"$notes/$node.job"
