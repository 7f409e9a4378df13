# Kills the `cat`s of the exec with the given marker, which closes its output.
# shellcheck disable=SC2013 # these paths hold no spaces
for file in $(grep -lsF "_rc_pipe=$1" /proc/[0-9]*/environ); do kill "${file//[^0-9]}"; done
