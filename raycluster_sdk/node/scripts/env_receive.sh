# Puts the $size bytes of the input at $target, all at once.
: "${target?}" "${size?}"
mkdir -p "${target%/*}" && new=$(mktemp "${target%/*}/.part.XXXXXX") || exit
head -c "$size" >"$new" && [[ $(stat -c %s "$new") == "$size" ]] && chmod 755 "$new" &&
    mv -f "$new" "$target" && exit
rm -f "$new"
exit 1
