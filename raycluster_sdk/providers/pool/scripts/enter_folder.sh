# Enters $folder, which is made if need be, and locks it until the script ends.
: "${folder?}"
# Not sticky, so that one user can take over another's claim. It gets its name with its mode set.
if [[ ! -e $folder ]]; then
    made=$(mktemp -d "$folder.XXXXXX") && chmod 777 "$made" || exit
    mv -nT "$made" "$folder" 2>/dev/null
    rmdir "$made" 2>/dev/null
fi
[[ -d $folder && ! -L $folder ]] || { echo "$folder must be a folder" >&2; exit 1; }
cd "$folder" && exec 7<. || exit
flock -w 30 7 || { echo "someone keeps $folder locked" >&2; exit 1; }

# Gives the file $1 the text $2 at once, or removes it if that is empty.
put() {
    [[ $2 ]] || { rm -f "$1"; return; }
    made=$(mktemp .new.XXXXXX) || return
    { printf '%s\n' "$2" >"$made" && chmod 644 "$made" && mv -fT "$made" "$1"; } ||
        { rm -f "$made"; return 1; }
}
