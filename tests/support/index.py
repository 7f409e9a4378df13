"""Package indexes on loopback, and a package that is built from source."""

import base64
import contextlib
import hashlib
import http.server
import io
import tarfile
import threading

from tests.support.wheels import Wheels

# It needs no other package, but for the module that `helper` names.
BACKEND = """
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    import helper
    return write(folder, {"built.py": f"WITH = {helper.VERSION!r}, {config_settings!r}"})

def build_editable(folder, config_settings=None, metadata_directory=None):
    with open("generated.py", "w") as file:
        file.write("VERSION = 'generated'")
    return write(folder, {"built.pth": os.getcwd()})

def write(folder, files):
    info = "built-1.0.dist-info"
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\\nName: built\\nVersion: 1.0\\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/built-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return "built-1.0-py3-none-any.whl"
"""
OWN_BACKEND = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Index(Wheels):
    """Set `login` to `user:password` to have it ask for that."""

    def __init__(self, folder, *, hashes=True):
        super().__init__(folder)
        self.hashes, self.login, self.url = hashes, None, None

    def add_source(self):
        """The package `built`, whose build imports `helper` without declaring it."""
        files = {
            "pyproject.toml": f'[project]\nname = "built"\nversion = "1.0"\n{OWN_BACKEND}',
            "backend.py": BACKEND,
        }
        with tarfile.open(self.folder / "built-1.0.tar.gz", "w:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"built-1.0/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))

    def _answer(self, path, authorization):
        if (
            self.login
            and authorization != f"Basic {base64.b64encode(self.login.encode()).decode()}"
        ):
            return 401, b""
        name = path.strip("/")
        if (self.folder / name).is_file():
            return 200, (self.folder / name).read_bytes()
        links = ""
        for file in self.folder.glob(f"{name}-*"):
            checksum = f"#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}" * self.hashes
            links += f'<a href="/{file.name}{checksum}">{file.name}</a>'
        return 200 if links else 404, links.encode()

    @contextlib.contextmanager
    def served(self):
        answer = self._answer

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                status, body = answer(self.path.replace("%2B", "+"), self.headers["Authorization"])
                self.send_response(status)
                self.send_header("Content-Type", "text/html")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            def do_HEAD(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            try:
                yield self
            finally:
                server.shutdown()
