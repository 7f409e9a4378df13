# Prints the directory, the count of arguments, the arguments and the environment, each ended by
# a NUL. The caller runs this too, so it must work in the bash 3.2 of macOS.
printf '%s\0' "$PWD" "$#" "$@"
for _rc_name in $(compgen -e); do printf '%s=%s\0' "$_rc_name" "${!_rc_name}"; done
