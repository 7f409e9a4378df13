# Makes the folder for the cluster's Python environments. Prints it, the architecture, and those of
# the paths in the arguments that this node cannot read. Each ends with a NUL.
: "${state?}" "${in_container?}"
cluster=${state%/*}
root=${HOME%/}/.local/share/raycluster_sdk/python_envs/${cluster##*/}
[[ $in_container ]] && root=$state/python_envs
mkdir -p "$root" || exit
printf '%s\0' "$root" "$HOSTTYPE"
for path; do [[ -r $path ]] || printf '%s\0' "$path"; done
