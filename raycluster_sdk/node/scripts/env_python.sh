# Finds a Python of one of the $versions, or has uv download the last of them. Prints what it found,
# and the folder of the environment with this $content for that Python. Needs env_uv.sh and
# env_whole.sh.
: "${uv?}" "${root?}" "${usual?}" "${own_home?}" "${versions?}" "${content?}" "${image?}" "${why?}" "${remedy?}"
find_python() { python=$("$uv" python find --no-project "$version" 2>/dev/null); }
for version in $versions; do find_python && break; done
if [[ ! $python && $root == "$usual" && $own_home != "${HOME%/}" ]]; then
    # uv would download it to a home that takes nothing.
    export UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$root/pythons}
    for version in $versions; do find_python && break; done
fi
if [[ ! $python ]] && ! { "$uv" python install "$version" >&2 && find_python; }; then
    cat >&2 <<END
This node has no Python $version$why, and uv could not download it. Do one of these:
  - Install it, by hand, in initialization_commands or in the image, and put it on the PATH of the
    login shell or of \`activate\`.
  - Set UV_PYTHON_INSTALL_MIRROR in \`env\` to a copy of uv's Python builds that the node can reach.
  - $remedy
    This node has:
$("$uv" python list --only-installed 2>/dev/null | sed 's/^/      /')
END
    exit 1
fi
# An environment only runs with the Python, and on the kind of system, that it was built for.
read -r name version python < <("$python" -I - "$content" "$image" <<'END'
import hashlib, os, platform, sys

content, image = sys.argv[1:]
python = os.path.realpath(sys._base_executable)
version = "%d.%d.%d" % sys.version_info[:3]
system = repr((python, platform.machine(), platform.libc_ver(), image))
name = "-".join(("env", content, version, hashlib.sha256(system.encode()).hexdigest()[:6]))
print(name, version, python)
END
) || exit
env=$root/$name
[[ ! -e $env/ready && -e $usual/$name/ready ]] && env=$usual/$name
printf 'found %s\n' "python $python" "version $version" "env $env"
! _rc_env_is_whole "$env" || echo "found ready"
