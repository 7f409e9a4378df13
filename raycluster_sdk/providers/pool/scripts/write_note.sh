# Replaces this user's note of the cluster $key with $new, or removes it. Needs enter_folder.sh.
: "${key?}" "${new?}"
put "note-$UID-$key" "$new"
