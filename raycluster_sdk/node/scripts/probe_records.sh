# Prints the record of each node that this user has here, after its cluster's and its own folder.
for file in {"${HOME%/}",{/var,}"/tmp/raycluster_sdk-$UID"}/.local/state/raycluster_sdk/*/*/record.json; do
    node=${file%/*}
    cluster=${node%/*}
    [[ $file == "${HOME%/}"/* || -O $file ]] || continue
    [[ -r $file ]] && printf '\nprobe record %s %s %s\n' "${cluster##*/}" "${node##*/}" "$(<"$file")"
done
printf '\nprobe done\n'
