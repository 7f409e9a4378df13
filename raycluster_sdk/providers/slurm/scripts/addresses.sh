# Prints Slurm's address of each node in "$@" whose name is an alias that nothing else resolves.
: "${clusters?}"
aliases=
for node; do getent hosts "$node" >/dev/null || aliases+=,$node; done
[[ $aliases ]] || exit 0
sinfo --noheader --all --Node ${clusters:+"--clusters=$clusters"} --nodes="${aliases#,}" \
    --format='address|%N|%o'
