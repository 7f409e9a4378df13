# Lies in a service's folder, and runs its `run` again whenever that ends, until `run` is gone.
# Launchers may call it as often as they like: only one stays.
cd "${0%/*}" || exit
if [[ $1 != marked ]]; then
    exec 9>>lock || exit
    # Not every file system has locks.
    flock -n -E 75 9 2>/dev/null
    (($? == 75)) && exit 0
    unset "${!RAYCLUSTER_@}" "${!SSH_@}"
    # shellcheck disable=SC1091 # service_install.sh writes it
    . ./variables
    RAYCLUSTER_SERVICE=${0%/*} exec bash --norc "$0" marked </dev/null >>log 2>&1
fi
pause=1
while [[ -e run ]]; do
    (($(wc -c <log) < 1000000)) || : >log
    began=$SECONDS
    bash --norc run &
    echo $! >pid
    wait $!
    [[ -e run ]] || break
    ((SECONDS - began < 60)) || pause=1
    sleep $pause
    ((pause = pause < 30 ? pause * 2 : 60))
done
