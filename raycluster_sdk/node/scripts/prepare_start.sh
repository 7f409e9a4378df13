# Runs before each start command.
: "${state?}" "${gcs_epoch?}"
for store in "$state"/gcs/*; do [[ ${store##*/} == "$gcs_epoch" ]] || rm -rf "$store"; done
rm -f "$state/logs" "$state/started"

# A later switch may come while this Ray still runs, whose environment must then not be pruned.
[[ -L $state/python_env ]] && ln -sfn "$(readlink "$state/python_env")" "$state/python_env.started"
# `ray start` keeps the limit on open files that it is given, which is often 1024.
files=$(ulimit -Hn)
[[ $files != unlimited ]] && ((files < 1048576)) || files=1048576
[[ $(ulimit -Sn) == unlimited ]] || (($(ulimit -Sn) >= files)) || ulimit -Sn "$files"
