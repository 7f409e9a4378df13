# The first process of a host. It lives until its standard input closes, which the end of the
# test process does too; the kernel then kills everything else on the host.
set -eu
disk=$1 switch=$2 port=$3 mac=$4 ipv4=$5 ipv6=$6 name=$7 cgroup=$8
shift 8
read -r outer_pid _ </proc/self/stat

ip -batch - <<END
link set lo up
link add eth0 address $mac type veth peer name $port netns $switch
address add $ipv4 dev eth0
address add $ipv6 dev eth0 nodad
link set eth0 up
END
echo "$name" >/proc/sys/kernel/hostname

mount --no-mtab --all --fstab "$disk/fstab"
cd "$disk/mounted"
pivot_root . run/machine
umount --no-mtab --lazy /run/machine
# The folders above Python's. They are the host's own copies by now.
[ $# = 0 ] || chmod o+x "$@"

mkdir /run/sshd
if [ "$cgroup" ]; then
    dockerd --cgroup-parent "/$cgroup" </dev/null >/var/log/dockerd.log 2>&1 &
fi
/usr/sbin/sshd -E /var/log/sshd.log </dev/null
[ ! -e /etc/with-cron ] || cron </dev/null >/dev/null
echo "$outer_pid"
exec -a init bash -c 'while read -r _; do :; done' >/dev/null
