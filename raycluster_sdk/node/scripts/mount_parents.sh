# Runs as the image's user, in a container without our volumes. The arguments are mount targets.
# Prints the home folder, whether the user's own mounts hold its `ray_results`, and then the missing
# folders above the targets that the user could have made. The engine is about to make those as root.
# Each ends with a NUL. Needs lasting.sh.
home=${HOME:-/root}
printf '%s\0' "$home" "$(is_lasting "$home/ray_results" && echo lasting)"
((UID)) || exit 0
for path; do
    [[ $path == /* ]] || path=$home/$path
    missing=()
    folder=$(realpath -ms -- "$path")
    while folder=${folder%/*}; [[ $folder && ! -e $folder ]]; do missing+=("$folder"); done
    if [[ -w $folder/ && ${#missing[@]} != 0 ]]; then printf '%s\0' "${missing[@]}"; fi
done
