# Replaces the claim in $folder/$slot with $new, or removes it if that is empty. Prints "done", but
# changes and prints nothing unless the claim's first line is $expected.
: "${folder?}" "${slot?}" "${expected?}" "${new?}"
# Not sticky, so that one user can take over another's claim. It gets its name with its mode set.
if [[ ! -e $folder ]]; then
    made=$(mktemp -d "$folder.XXXXXX") && chmod 777 "$made" || exit
    mv -nT "$made" "$folder" 2>/dev/null
    rmdir "$made" 2>/dev/null
fi
[[ -d $folder && ! -L $folder ]] || { echo "$folder must be a folder" >&2; exit 1; }
cd "$folder" && exec 7<. || exit
flock -w 30 7 || { echo "someone keeps $folder locked" >&2; exit 1; }
token=
[[ -f $slot && ! -L $slot ]] && IFS= read -r token <"$slot"
[[ $token == "$expected" ]] || exit 0
if [[ $new ]]; then
    made=$(mktemp .new.XXXXXX) || exit
    { printf '%s\n' "$new" >"$made" && chmod 644 "$made" && mv -fT "$made" "$slot"; } ||
        { rm -f "$made"; exit 1; }
else
    rm -f "$slot" || exit
fi
echo "done"
