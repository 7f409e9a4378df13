# Functions for ~/ray_bootstrap_config.yaml. A head asks cloud metadata addresses where it runs,
# unless that file exists. Each head that needs it says so with a file `quiet` in its own folder,
# and the last one to go removes it. Where the home takes no file, start_hook.py steps in.
: "${state?}"
file=${home:-$HOME}/ray_bootstrap_config.yaml
notice='# Keeps Ray from calling cloud metadata services. raycluster_sdk removes it at down().'
needed() { compgen -G "${state%/*/*}/*/*/quiet" >/dev/null; }
provide() { [[ -e $file ]] || printf '%s\n{}\n' "$notice" 2>/dev/null >"$file" || :; }
release() {
    rm -f "$state/quiet"
    needed || ! grep -qsxF "$notice" "$file" || { rm -f "$file"; ! needed || provide; }
}
