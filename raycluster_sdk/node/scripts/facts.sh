# Prints what runs on a host or in a container, in sections that facts.py parses. Changes nothing.
# Needs env_whole.sh.
: "${state?}" "${node_folder?}" "${side_b?}" "${spare_home?}"
export LC_ALL=C
say() { printf '\036\037%s\n%s' "$1" "$2"; }
say system "$OSTYPE"
say home "$HOME"
say spare_home "$spare_home"
say architecture "$HOSTTYPE"
say owner "$UID:${GROUPS[0]}"
say ssh "$SSH_CONNECTION"
if [[ $state == "$side_b" ]]; then
    [[ -d $state ]] && say folder
    [[ -e $node_folder/record.json ]] && say other_side
elif [[ -d $side_b ]]; then
    # The folder may hold nothing but what the sides share.
    say other_side
elif [[ -d $state ]]; then
    say folder
fi
if [[ -e $state/record.json ]]; then say record; cat "$state/record.json" || exit; fi
exec 2>/dev/null
read -r line <"$state/token" && say token "$line"
for store in "$state"/gcs/*; do compgen -G "$store/*" >/dev/null && say store "${store##*/}"; done
read -r line <"$state/applied" && say applied "$line"
passed=()
read -ra passed <"$state/environment" && say environment "$(<"$state/environment")"
say glibc; getconf GNU_LIBC_VERSION
_rc_env_is_whole "$state/python_env" && say python_env
line=${state%/*}
line=${spare_home:-${HOME%/}}/.local/share/raycluster_sdk/python_envs/${line##*/}
[[ -d $state/python_env.next ]] && line=$(readlink "$state/python_env.next") && line=${line%/*}
[[ -d $line && $line != "$state"/* ]] && say python_envs "$line"
read -r line </proc/sys/kernel/random/boot_id
say machine "$line"; readlink /proc/self/ns/net /proc/self/ns/pid
read -r _ booted < <(grep ^btime /proc/stat)
# A container, or a host that is one, began with its first process.
read -r line </proc/1/stat || line=
read -ra fields <<<"${line##*) }"
say booted $((booted + fields[19] / 100))
say ports; grep -h ' 0A ' /proc/net/tcp /proc/net/tcp6
grep -qszxF "RAYCLUSTER_RAY=$state" /proc/[0-9]*/environ && say starting
raylet='' gcs='' others=()
programs='raylet/raylet|gcs/gcs_server|dashboard/dashboard\.py|ray\.util\.client\.server'
# shellcheck disable=SC2013 # these paths hold no spaces
for file in $(grep -lsE "$programs" /proc/[0-9]*/cmdline); do
    process=${file%/*}
    # Containers with networks of their own are other machines.
    [[ $process/net/dev -ef /proc/self/net/dev ]] || continue
    say process; printf '%s\0' "${process##*/}"
    ours='' mode='' token='' path=$HOME/.ray/auth_token
    while IFS= read -r -d '' line; do
        case $line in
        "RAYCLUSTER_RAY=$state") ours=1 ;;&
        RAYCLUSTER_* | OMP_NUM_THREADS=* | PYTHONWARNINGS=*) printf '%s\0' "$line" ;;
        RAY_AUTH_MODE=*) mode=${line#*=} ;;
        RAY_AUTH_TOKEN=*) token=${line#*=} ;;
        RAY_AUTH_TOKEN_PATH=*) path=${line#*=} ;;
        esac
    done <"$process/environ"
    if [[ $ours && ${mode,,} != disabled ]]; then
        [[ $token ]] || read -r token <"$path"
        printf 'token=%s\0' "$token"
    fi
    printf '\0'
    while IFS= read -r -d '' line; do
        printf '%s\0' "$line"
        case $line in
        --raylet_socket_name=*) socket=${line#*=} ;;
        --log_dir=*) logs=${line#*=} ;;
        esac
    done <"$file"
    [[ $ours ]] || continue
    IFS= read -r -d '' line <"$file"
    case $line in
    */raylet)
        raylet=$process
        say raylet_sockets; ls -l "$process/fd"
        # A raylet that is starting has no socket yet; one that lost the file still has it open.
        if [[ ! -S $process/root$socket || ! -d $process/root$logs ]]; then
            grep -qF " $socket" /proc/net/unix && say session_lost
        fi
        ;;
    */gcs_server) gcs=$process ;;
    *) others+=("$process/fd") ;;
    esac
done
# The variables that came from a caller are on no disk.
if [[ ${raylet:-$gcs} && ${#passed[@]} != 0 ]]; then
    say passed
    for line in "${passed[@]}"; do grep -az -m1 "^$line=" "${raylet:-$gcs}/environ"; done
fi
# Without a raylet to ask, only its sockets tell which port the dashboard took.
if [[ $gcs && ! $raylet ]]; then
    for folder in "$gcs/fd" "${others[@]}"; do
        say "sockets ${folder//[^0-9]}"; ls -l "$folder"
    done
fi
