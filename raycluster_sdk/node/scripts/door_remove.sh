# Stops the front door, and removes its folder from the host. Needs services.sh.
: "${state?}"
remove_service "$state/services/door" && _rc_unlinger && rm -rf "$state"
