# Functions that set aside what jobs wrote in their working_dir, with the script $keep_them.
# shellcheck disable=SC2154,SC2034 # the caller sets $state, and that script reads the variables
: "${kept_place?}" "${keep_them?}" "${own_home?}"

# In a user's own temp folder, only the sessions that our commands made are ours.
own_sessions() {
    local temp
    cat "$state/ray_sessions"
    while read -r temp; do printf '%s\n' "$temp"/session_[0-9]*; done <"$state/temp"
} 2>/dev/null

# For the session folders in "$@". If it fails, they must stay.
keep_job_files() (
    packages=() kept=$kept_place owner=''
    for session; do
        [[ -O $session || $UID == 0 ]] || continue
        for package in "$session"/runtime_resources/working_dir_files/*/; do
            [[ -d $package && ! -L ${package%/} ]] && packages+=("${package%/}")
        done
    done
    ((${#packages[@]})) || exit 0
    if [[ $kept != /* ]]; then
        kept=$own_home/$kept
    elif ((UID == 0)); then
        owner=$(stat -c %u:%g -- "${packages[0]}")
    fi
    eval "$keep_them"
) </dev/null

keep_all_job_files() {
    local sessions
    mapfile -t sessions < <(own_sessions | sort -u)
    keep_job_files "${sessions[@]}"
}
