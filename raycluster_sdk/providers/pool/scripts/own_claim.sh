# Succeeds if the claim in $folder/$slot is our user's, and has the text $ours.
: "${folder?}" "${slot?}" "${ours?}"
[[ -O $folder/$slot && ! -L $folder/$slot ]] && grep -qF -- "$ours" "$folder/$slot"
