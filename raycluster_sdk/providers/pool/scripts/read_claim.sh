# Prints a host's claim in $folder/$slot, its notes, and the signs of life there. Changes nothing.
# shellcheck disable=SC2015  # The last part is for any of the tests before it.
: "${folder?}" "${slot?}"
export LC_ALL=C
exec 2>/dev/null
read -r boot </proc/sys/kernel/random/boot_id
echo "machine $boot $(readlink /proc/self/ns/net) $(readlink /proc/self/ns/pid)"
file=$folder/$slot
if [[ -f $file && ! -L $file && -s $file ]]; then
    [[ -O $file ]] && echo "ours yes"
    echo "owner $(stat -c %U "$file")"
    head -c 200000 "$file" | { IFS= read -r token; IFS= read -r body; printf 'token %s\nbody %s\n' "$token" "$body"; }
fi
for file in "$folder"/note-*; do
    [[ -f $file && ! -L $file ]] && IFS= read -rn 200000 body <"$file" || continue
    if [[ -O $file ]]; then echo "own_note $body"; else echo "note $body"; fi
done
for file in "$folder/left-$UID"-*-"$slot"; do
    [[ -f $file && ! -L $file && -O $file ]] && echo "left $(tail -n 1 "$file")"
done
for place in "${folder%/*}" "$HOME"; do
    [[ -w $place ]] && read -r blocks size inodes all < <(stat -fc '%a %S %d %c' "$place") || continue
    ((blocks * size < 1048576 || (all > 0 && inodes < 20))) && echo "full $place"
done
# Where other users' processes are hidden, nobody can tell that their Ray has ended.
[[ -e /proc/1/cmdline ]] || echo "hidden yes"
# shellcheck disable=SC2013 # these paths hold no spaces
for file in $(grep -lszE '(raylet/raylet|gcs/gcs_server)$' /proc/[0-9]*/cmdline); do
    label=$(grep -aoE 'raycluster/cluster\W+[[:alnum:]_.-]+' "$file" | head -n 1)
    echo "ray ${label##*[^[:alnum:]_.-]}"
done
# A cluster's lock file goes with its holder, unless the host goes down first.
read -r _ booted < <(grep ^btime /proc/stat)
read -r line </proc/1/stat || line=
read -ra fields <<<"${line##*) }"
for file in /tmp/raycluster-*.lock; do
    written=$(stat -c %Y "$file") || continue
    ((written >= booted + fields[19] / 100)) || continue
    if [[ -O $file ]]; then echo "own_lock ${file##*/}"; else echo "lock ${file##*/}"; fi
done
exit 0
