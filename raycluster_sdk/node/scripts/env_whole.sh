# Whether nothing has been deleted from the environment $1. Its file `ready` names a file or a
# folder of each package, so this starts no process.
_rc_env_is_whole() {
    local part
    [[ -e $1/ready && -x $1/bin/python && -x $1/bin/ray ]] || return
    while IFS= read -r part; do [[ -e $1/$part ]] || return; done <"$1/ready"
    return 0
}
