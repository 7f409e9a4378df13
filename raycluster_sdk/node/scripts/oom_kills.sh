# Prints how many processes the kernel has killed for lack of memory: in this container, where it
# has a count of its own, or else on the host.
oom_kills() {
    local count
    read -r _ count < <(
        grep -hs '^oom_kill ' /sys/fs/cgroup/memory.events
        [[ -e /.dockerenv ]] && grep -hs '^oom_kill ' /sys/fs/cgroup/memory/memory.oom_control
        grep -hs '^oom_kill ' /proc/vmstat
    )
    echo "${count:-0}"
}
