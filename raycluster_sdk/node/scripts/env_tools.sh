# Gives jobs in the environment $env what Ray's runtime_env needs, `python -m pip` and `python -m uv`,
# and uv itself. They lie outside its packages, which stay as they were locked and come first.
: "${env?}" "${uv?}" "${root?}"
add_tools() {
    mkdir -p "$env"/tools/{bin,lib} || return
    if [[ ! -x $env/tools/bin/uv ]]; then
        # Our own goes from $root when a newer one comes.
        { [[ $uv == "$root"/* ]] && ln -f "$uv" "$env/tools/bin/uv" 2>/dev/null; } ||
            ln -sfn "$uv" "$env/tools/bin/uv" || return
    fi
    compgen -G "$env/lib/python*/site-packages/_raycluster_tools.pth" >/dev/null && return
    "$env/bin/python" -I - "$env/tools/lib" <<'END'
import pathlib, sys, sysconfig, zipfile

tools = pathlib.Path(sys.argv[1])
(tools / "uv.py").write_text("""\
import os, sys

def find_uv_bin():
    return os.path.normpath(os.path.join(__file__, "../../bin/uv"))

if __name__ == "__main__":
    os.execve(find_uv_bin(), ["uv", *sys.argv[1:]], {**os.environ, "VIRTUAL_ENV": sys.prefix})
""")
try:
    # Ray needs virtualenv for a runtime_env, and that carries pip, so no index is asked.
    from virtualenv.seed.wheels.embed import get_embed_wheel

    with zipfile.ZipFile(get_embed_wheel("pip", "%d.%d" % sys.version_info[:2]).path) as wheel:
        wheel.extractall(tools, [name for name in wheel.namelist() if name.startswith("pip/")])
except (ImportError, AttributeError):
    pass
# Relative, so that it holds in the copies that Ray makes of the environment.
pathlib.Path(sysconfig.get_path("purelib"), "_raycluster_tools.pth").write_text("../../../tools/lib\n")
END
}
