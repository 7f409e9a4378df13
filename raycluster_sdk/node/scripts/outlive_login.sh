# Where logind kills a login's processes as it closes (KillUserProcesses), moves this shell into a
# scope of the user's systemd. If that is not allowed, leaves a file that says so. Needs linger.sh.
: "${state?}"
_rc_dies_with_login() {
    local user kills only spared
    [[ -d /run/systemd/system && $(</proc/$$/cgroup) == */session-*.scope* ]] || return
    { read -r _ kills && read -r _ _ only && read -r _ _ spared; } < <(
        busctl get-property org.freedesktop.login1 /org/freedesktop/login1 \
            org.freedesktop.login1.Manager KillUserProcesses KillOnlyUsers KillExcludeUsers
    ) || return
    user=\"$(id -un)\"
    [[ ${spared:-\"root\"} != *"$user"* ]] || return
    if [[ $only ]]; then [[ $only == *"$user"* ]]; else [[ $kills == true ]]; fi
}
_rc_leave_login() {
    local tick scope=raycluster-$$-$RANDOM.scope
    _rc_may_linger && _rc_linger || return
    # With Delegate, systemd does not stop all of Ray when the kernel kills one task.
    DBUS_SESSION_BUS_ADDRESS=unix:path=$XDG_RUNTIME_DIR/bus busctl --user call \
        org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
        StartTransientUnit 'ssa(sv)a(sa(sv))' "$scope" fail 3 PIDs au 1 $$ Delegate b true \
        TasksMax t 18446744073709551615 0 || return
    for ((tick = 0; tick < 100; tick++)); do
        [[ $(</proc/$$/cgroup) == *"$scope"* ]] && return
        sleep 0.05
    done
    return 1
}
if _rc_dies_with_login && ! _rc_leave_login; then
    : >"$state/dies_with_login"
elif [[ -e $state/dies_with_login ]]; then
    rm -f "$state/dies_with_login"
fi </dev/null &>/dev/null
