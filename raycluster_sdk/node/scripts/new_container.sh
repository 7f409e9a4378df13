# Runs as root in a node's new container. It takes in the results that the old one had no volume for.
: "${state?}" "${home?}"
# Files that have not changed since are the image's.
: >"$state/container"
if [[ -d $state/ray_results ]]; then
    mkdir -p -- "$home/ray_results" &&
        cp -a --backup=numbered -- "$state/ray_results/." "$home/ray_results" &&
        rm -rf -- "$state/ray_results" || exit
fi
