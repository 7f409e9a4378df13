# Replaces the claim in $slot with $new, or removes it if that is empty. Prints "done", but changes
# and prints nothing unless the claim's first line is $expected. Needs enter_folder.sh.
: "${slot?}" "${expected?}" "${new?}"
token=
[[ -f $slot && ! -L $slot ]] && IFS= read -r token <"$slot"
[[ $token == "$expected" ]] || exit 0
put "$slot" "$new" && echo "done"
