# Prints the user's jobs whose names begin with $prefix, and the notes on them. Needs login.sh.
: "${prefix?}" "${notes?}"
# The notes come first, since each is written after its job has been queued.
for file in "$notes"/*.job; do
    read -r note 2>/dev/null <"$file" || continue
    node=${file##*/}
    echo "note|${node%.job}|${note// /|}|$(tail -n 1 "${file%.job}.log" 2>/dev/null | head -c 300)"
done
jobs=$(squeue --me --all --noheader --states=all --format='job|%i|%T|%r|%N|%L|%l|%j') || exit
grep -F "|$prefix" <<<"$jobs"
exit 0
