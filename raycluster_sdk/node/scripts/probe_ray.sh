# Prints whether the generated start command would find Ray and its extras, as
# `probe KEY VALUE` lines. It does not import Ray, which takes a second.
echo
program=$(type -P ray)
if [[ $(type -t ray) == function || $(type -t ray) == alias ]]; then
    : # The user's own, which may lead anywhere.
elif [[ ! -x $program ]]; then
    echo "probe no_ray $PATH"
elif read -r line <"$program"; then
    # A shim, such as pyenv's, hides its Python. Nothing is then said of the packages.
    if [[ $line == '#!'*python* ]]; then
        read -r -a python <<<"${line:2}"
    elif [[ -e ${program%/*}/../pyvenv.cfg ]]; then
        python=("${program%/*}/python")
    fi
    [[ ${python[0]} ]] && cd / && "${python[@]}" -c '
import importlib.util, os, runpy
for name in ("aiohttp", "aiohttp_cors", "grpc", "opencensus", "prometheus_client", "pydantic"):
    if importlib.util.find_spec(name) is None:
        print("probe lacks", name)
folder = os.path.dirname(importlib.util.find_spec("ray").origin)
print("probe version", runpy.run_path(folder + "/_version.py")["version"])
' 2>/dev/null
fi
echo "probe done"
