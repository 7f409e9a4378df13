# Prints the user's name if systemd will end their processes when their last session closes.
user=$(id -un)
if [[ -d /run/systemd/system && ! -e /var/lib/systemd/linger/$user ]]; then printf %s "$user"; fi
