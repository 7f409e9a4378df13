# Functions that start and remove the service in the folder $1. Needs processes.sh and linger.sh.
: "${state?}"

# Sets $launcher to the one in use, $tag to its name for the service, and $unit to its unit's file.
describe_service() {
    launcher=''
    read -r launcher 2>/dev/null <"$1/launcher"
    read -r tag _ < <(cksum <<<"$1")
    tag=raycluster-${1##*/}-$tag
    unit=$HOME/.config/systemd/user/$tag.service
}

# Replaces the lines that end in $tag with the arguments. Our own edits take turns.
edit_crontab() (
    exec 8<"$(type -P crontab)" && flock -w 20 8
    if ! old=$(LC_ALL=C crontab -l 2>&1); then
        # An unread crontab must not be taken for an empty one.
        [[ $old == *'no crontab'* || $old == *'No such file'* ]] || { echo "$old" >&2; exit 1; }
        old=''
    fi
    new=$([[ $old ]] && grep -av " # $tag\$" <<<"$old"; (($#)) && printf "%s # $tag\n" "$@")
    [[ $new == "$old" ]] && exit
    if [[ $new ]]; then crontab - <<<"$new"; else crontab -r; fi
)

# Has the launcher $2 start the service from now on, and starts it.
launch_service() {
    local path
    echo "$2" >"$1/launcher" || return
    describe_service "$1"
    case $launcher in
    systemd)
        # As bytes, since a unit gives its own meaning to %, $, quotes and spaces.
        path=$(printf %s "${1//\$/\$\$}" | sed 's/%/%%/g' | od -An -v -tx1 | tr -d '\n' | sed 's/ /\\x/g')
        [[ $1 =~ ^[A-Za-z0-9_./-]+$ ]] && path=$1
        _rc_linger && mkdir -p "${unit%/*}" || return
        # A shared home shows the unit to every host. Ray may be among its processes, and must stay.
        printf '%s\n' '[Unit]' "Description=The ${1##*/} of a Ray node (raycluster_sdk)" \
            "ConditionHost=$HOSTNAME" '[Service]' "ExecStart=$BASH --norc $path/keep" \
            Restart=always RestartSec=10 KillMode=process OOMPolicy=continue TasksMax=infinity \
            '[Install]' WantedBy=default.target >"$unit" || return
        systemctl --user --quiet enable --now "$tag"
        return
        ;;
    cron)
        # cron ends a command at a %, however it is quoted.
        path=${1//\'/\'\\\'\'}
        path="$BASH --norc '${path//%/\'\\%\'}/keep' >/dev/null 2>&1"
        edit_crontab "@reboot $path" "* * * * * $path" || return
        ;;
    esac
    # shellcheck disable=SC2046 # an image need not have setsid
    ($(type -P setsid) bash --norc "$1/keep" </dev/null &>/dev/null &)
}

# After this nothing starts the service again, though it may still run.
unlaunch_service() {
    describe_service "$1"
    case $launcher in
    systemd)
        export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/run/user/$UID}
        rm -f "$unit" "${unit%/*}/default.target.wants/$tag.service" || return
        rmdir "${unit%/*}/default.target.wants" "${unit%/*}" "${unit%/*/*}" "${unit%/*/*/*}"
        systemctl --user stop "$tag"
        systemctl --user daemon-reload
        systemctl --user reset-failed "$tag"
        ;;
    cron) edit_crontab 2>&8 || return ;;
    esac 8>&2 2>/dev/null
    rm -f "$1/launcher"
}

stop_service() { unlaunch_service "$1" && _rc_end "RAYCLUSTER_SERVICE=$1" 40; }

remove_service() {
    [[ -d $1 ]] || return 0
    stop_service "$1" && rm -rf "$1" || return
    rmdir "${1%/*}" 2>/dev/null
    return 0
}
