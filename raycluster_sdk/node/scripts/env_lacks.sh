# Makes the empty folder $incoming, and prints those of the paths in the arguments that this node
# cannot read. Each ends with a NUL.
: "${incoming?}"
rm -rf "$incoming" && mkdir -p "$incoming" || exit
for path; do [[ -r $path ]] || printf '%s\0' "$path"; done
