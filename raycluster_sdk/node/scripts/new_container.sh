# Runs as root in a node's new container. It takes in the results that the old one had no volume for.
: "${node_folder?}" "${home?}"
# Files that have not changed since are the image's.
: >"$node_folder/container"
if [[ -d $node_folder/ray_results ]]; then
    mkdir -p -- "$home/ray_results" &&
        cp -a --backup=numbered -- "$node_folder/ray_results/." "$home/ray_results" &&
        rm -rf -- "$node_folder/ray_results" || exit
fi
