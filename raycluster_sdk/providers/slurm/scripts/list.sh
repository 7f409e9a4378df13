# Prints the user's jobs whose names begin with $prefix, and the notes on them. Needs login.sh.
# $fields are squeue's. $asked lists the site's clusters that the config names, "." for the default.
: "${prefix?}" "${notes?}" "${fields?}" "${asked?}"
declare -A places=()
IFS=, read -ra names <<<"$asked"
for name in "${names[@]}"; do
    [[ $name == . ]] && name=${SBATCH_CLUSTERS:-.}
    for place in ${name//,/ }; do places[$place]=asked; done
done
[[ -e $notes/down ]] && echo "down|"
# The notes come first, since each is written after its job has been queued.
for file in "$notes"/*.job; do
    read -r note 2>/dev/null <"$file" || continue
    node=${file##*/} job=${note%% *}
    [[ $job == *\;* ]] && places[${job#*;}]=noted || places[.]=noted
    [[ -e ${file%.job}.released ]] && echo "released|${node%.job}"
    [[ -s ${file%.job}.released ]] && echo "report|${node%.job}|$(head -n 1 "${file%.job}.released")"
    echo "note|${node%.job}|${note// /|}|$(tail -n 1 "${file%.job}.log" 2>/dev/null | head -c 300)"
done
# One at a time, since squeue passes over those of a list that it cannot reach.
for place in "${!places[@]}"; do
    # In a federation, a job may run on another cluster than the one that took it.
    [[ $place == . ]] && where=--sibling || where=--clusters=$place
    if ! jobs=$(SLURM_TIME_FORMAT=%s squeue --me --all --noheader --states=all "$where" \
        --Format="$fields"); then
        [[ $place != . && ${places[$place]} == asked ]] && exit 3
        exit 1
    fi
    while IFS= read -r job; do
        [[ $job == *"|$prefix"* ]] && echo "job|$place|$job"
    done <<<"$jobs"
done
echo "logs|$notes/logs"
date +'now|%s'
