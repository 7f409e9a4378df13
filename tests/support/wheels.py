"""A folder of tiny wheels, which stands in for a package index."""

import site
import zipfile
from importlib import metadata


class Wheels:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.uv_args = ["--no-index", "--find-links", str(folder)]

    def add(self, name, version, *needs, files=None, platform="any"):
        """A package whose module has `VERSION` unless `files` say otherwise."""
        info = f"{name}-{version}.dist-info"
        header = [f"Name: {name}", f"Version: {version}", "Provides-Extra: default"]
        header += [f"Requires-Dist: {each}" for each in needs]
        content = {
            **(files or {f"{name}.py": f"VERSION = {version!r}"}),
            f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *header, ""]),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-{platform}",
        }
        if name == "ray":
            content[f"{info}/entry_points.txt"] = "[console_scripts]\nray=ray.scripts.scripts:main"
        content[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*content, f"{info}/RECORD"])
        path = self.folder / f"{name}-{version}-py3-none-{platform}.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for member, text in content.items():
                wheel.writestr(member, text)
        return path

    def add_hollow_ray(self, version="2.61.0"):
        """It can be imported, and no more."""
        self.add("ray", version, files={"ray.py": "", "aiohttp_cors.py": ""})

    def add_working_ray(self):
        """It leads to the Ray of the Python that runs the tests."""
        paths = "\n".join(site.getsitepackages())
        self.add("ray", metadata.version("ray"), files={"linked_ray.pth": paths})
