# Prints a node's tools, room and limits as `probe KEY VALUE` lines. Changes nothing.
# $tools are the programs to look for.
: "${tools?}"
printf '\nprobe time %(%s)T\n' -1
for tool in $tools; do [[ -x $(type -P "$tool") ]] || echo "probe missing $tool"; done
room() {
    command df -Pk "$2" 2>/dev/null | { read -r _ && read -r _ _ _ free _ && echo "probe $1 $free"; }
}
# Little is stored in a home that is read-only, or that XDG_DATA_HOME leads away from.
[[ -w $HOME && ($XDG_DATA_HOME != /* || $XDG_DATA_HOME == "$HOME"/*) ]] && room disk_home "$HOME"
room disk_temp "${RAY_TMPDIR:-${TMPDIR:-/tmp}}"
room shm /dev/shm
while read -r key amount _; do
    [[ $key == MemAvailable: ]] && echo "probe memory $amount"
done </proc/meminfo
echo "probe open_files $(ulimit -Hn)"
read -r range 2>/dev/null </proc/sys/net/ipv4/ip_local_port_range && echo "probe kernel_ports $range"
echo "probe cpus $(nproc 2>/dev/null)"
if type -P nvidia-smi >/dev/null; then
    if listed=$(timeout 20 nvidia-smi -L 2>&1); then
        while read -r line; do [[ $line == GPU* ]] && echo "probe gpu $line"; done <<<"$listed"
    else
        echo "probe gpu_error ${listed%%$'\n'*}"
    fi
fi
echo "probe done"
