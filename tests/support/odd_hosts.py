"""Making a rack's hosts like the compute nodes of a computing centre."""

LONG = "/var/tmp/" + "long" * 28


def lock_home(host):
    host.run("mount --bind /home/ops /home/ops && mount -o remount,bind,ro /home/ops", "root")


def remove_home(host):
    host.run("cp ~ops/.ssh/authorized_keys /etc/ssh/keys; chmod 644 /etc/ssh/keys", "root")
    host.configure_sshd("AuthorizedKeysFile /etc/ssh/keys")
    host.run("rm -rf /home/ops", "root")


def stored(host):
    """What the library has left in the temporary folders."""
    return host.run("ls -d /tmp/ray-* /var/tmp/raycluster*", "root", check=False).split()
