# Removes the claim that our user's supervisor has put aside under $key. Needs enter_folder.sh.
: "${key?}"
put "left-$UID-$key" ''
