# Runs after each start command, whatever its outcome. Notes what is needed to say later why Ray
# died, and deletes all but the newest $keep of the node's Ray sessions. Prints "unmarked" if the
# command started Ray without our variables. Needs processes.sh, unmarked.sh, oom_kills.sh and
# job_files.sh.
# shellcheck disable=SC2154 # set by those scripts
: "${state?}" "${keep?}"
exec 2>/dev/null
started='' logs=''
for pid in $(_rc_matching '(raylet/raylet|gcs/gcs_server)$'); do
    grep -qszxF "RAYCLUSTER_RAY=$state" "/proc/$pid/environ" || continue
    program='' log=''
    while IFS= read -r -d '' word; do
        program=${program:-${word##*/}}
        case $word in
        --log_dir=*) logs=${word#*=} ;;
        --stdout_filepath=*) log=${word#*=} ;;
        esac
    done <"/proc/$pid/cmdline"
    started+="$program $pid $log"$'\n'
done

if [[ $logs ]]; then
    _rc_which_boot
    printf 'boot %s\noom_kills %s\n%s' "$_rc_boot" "$(oom_kills)" "$started" >"$state/started"
    echo "$logs" >"$state/logs"
    echo "${logs%/*}" >>"$state/ray_sessions"
    rm -f "$state/suspects"
else
    new_raylets >>"$state/suspects"
    find_ray_sessions
    for pid in $programs; do
        grep -qszE '(raylet/raylet|gcs/gcs_server)$' "/proc/$pid/cmdline" &&
            ! grep -qsz '^RAYCLUSTER_RAY=' "/proc/$pid/environ" && _rc_stat "$pid" && echo unmarked
    done
fi

kept='' previous='' count=0
# A session's name begins with its date.
while IFS=/ read -r name path; do
    [[ $name == session_[0-9]* && -d $path ]] || continue
    [[ $name == "$previous" ]] || count=$((count + 1))
    previous=$name
    # shellcheck disable=SC2062 # the pattern comes from the input, and is so on no command line
    if ((count <= keep)) || grep -qsFf - /proc/[0-9]*/cmdline <<<"$name" ||
        ! keep_job_files "$path" >/dev/null; then
        kept+=$path$'\n'
    else
        rm -rf "$path"
    fi
done < <(own_sessions | while read -r path; do echo "${path##*/}/$path"; done | LC_ALL=C sort -ru)
printf %s "$kept" >"$state/ray_sessions"
exit 0
