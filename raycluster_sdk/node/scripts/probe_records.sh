# Prints the record of each node that this user has here, after its cluster's and its own folder.
for file in "${HOME%/}"/.local/state/raycluster_sdk/*/*/record.json; do
    node=${file%/*}
    cluster=${node%/*}
    [[ -r $file ]] && printf '\nprobe record %s %s %s\n' "${cluster##*/}" "${node##*/}" "$(<"$file")"
done
printf '\nprobe done\n'
