"""One host of a rack: real OpenSSH in namespaces of its own."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path, PurePosixPath

from tests.support import host_disk
from tests.support.host_disk import LOGIN_PATH, OWN_FOLDERS, USER
from tests.support.needs import require
from tests.support.rack_network import SYSTEM_PATH, call, remove_cgroups

_BOOT = Path(__file__).with_name("host_boot.sh")
_NAMESPACES = ("--net", "--pid", "--mount", "--uts", "--ipc")
_HELPER = "raycluster-helper "
_SERVICES = ("sshd", "dockerd", "containerd", "cron")


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)


class Host:
    def __init__(self, rack, index):
        self._rack, self._network = rack, rack.network
        self._number = index + 10
        self.name = f"host{index}"
        self.ip = self._network.ip(self._number)
        self.ipv6 = self._network.ipv6(self._number)
        self.disk = self._network.folder / self.name
        self._homes = rack.shared_homes or self.disk / "home"
        self._cgroup = f"raycluster-test-{self._network.name}-{index}" if rack.docker else ""
        self._process = self._init = None
        self._is_cut = False

    def __repr__(self):
        return f"<{self.name} at {self.ip}>"

    def run(self, command, user=USER, *, check=True, stdin=subprocess.DEVNULL):
        """Run bash text in the user's home, without SSH, and return its standard output."""
        home = _home(user)
        argv = [
            *("nsenter", f"--target={self._init}", *_NAMESPACES),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"),
            *("bash", "--norc", "-c", f"cd; {command}"),
        ]
        env = {"PATH": LOGIN_PATH, "HOME": home, "USER": user, "LOGNAME": user, "LANG": "C.UTF-8"}
        # Files, because a process left in the background would hold a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            done = subprocess.run(
                argv, stdin=stdin, stdout=out, stderr=err, env=env, start_new_session=True
            )
            out.seek(0)
            err.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in (out, err))
        if check and done.returncode:
            raise RuntimeError(f"{self}: status {done.returncode}: {command}\n{output}{errors}")
        return output

    def path(self, path):
        """Where the test finds a file of the host. What the test creates there belongs to root."""
        path = str(path)
        inside = PurePosixPath(_home(USER), path[2:] if path[:2] in ("~", "~/") else path)
        for folder in OWN_FOLDERS:
            if inside.is_relative_to(folder):
                own = self._homes if folder == "/home" else host_disk.own_folder(self.disk, folder)
                return own / inside.relative_to(folder)
        return Path(f"/proc/{self._init}/root{inside}")

    def processes(self):
        """Command lines by the host's own process ids, without its init, sshd and engine.

        Nor with our helpers, which belong to open connections.
        """
        return {
            pid: command
            for pid, name, command in self._all_processes()
            if pid != 1 and not name.startswith(_SERVICES) and not command.startswith(_HELPER)
        }

    def helpers(self):
        return [pid for pid, _, command in self._all_processes() if command.startswith(_HELPER)]

    def cut(self):
        """Drop every packet to and from the host, silently."""
        self._is_cut = True
        self._network.configure(f"link set {self.name} nomaster")

    def mend(self):
        self._is_cut = False
        self._network.configure(f"link set {self.name} master switch up")
        # A look-up that is about to fail would take the next connection with it.
        call("ip", "neighbour", "flush", "to", self.ip, "dev", self._network.name)

    def hide(self):
        """Drop what the host sends to the test, silently. The other hosts still reach it."""
        self.run(f"ip route replace blackhole {self._rack.client_ip}/32", "root")

    def show(self):
        self.run(f"ip route flush {self._rack.client_ip}/32", "root")

    def firewall(self, *open_ports, verdict="DROP"):
        """Let in only SSH and these TCP ports or `LOW:HIGH` ranges. It replaces earlier rules."""
        require(shutil.which("iptables-restore", path=SYSTEM_PATH), "a firewall needs iptables")
        rules = [
            "*filter",
            "-A INPUT -i lo -j ACCEPT",
            "-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT",
            *(f"-A INPUT -p tcp --dport {ports} -j ACCEPT" for ports in (22, *open_ports)),
            f"-A INPUT -p tcp -j {verdict}",
            "COMMIT",
        ]
        self.run(f"printf '%s\\n' {shlex.join(rules)} | iptables-restore", "root")

    def listening(self):
        """The TCP ports on which anything but sshd listens."""
        rows = self.run("ss -Hltn", "root").splitlines()
        return {int(row.split()[3].rpartition(":")[2]) for row in rows} - {22}

    def drop_ssh(self):
        """Kill the live SSH connections. New ones are accepted."""
        listener = int(self.path("/run/sshd.pid").read_text())
        pids = [p for p, name, _ in self._all_processes() if name[:4] == "sshd" and p != listener]
        self.run(f"kill -KILL {' '.join(map(str, pids))}", "root", check=False)

    def configure_sshd(self, *lines):
        """Restart sshd with these lines before the usual ones. Live connections stay."""
        text = "".join(f"{line}\n" for line in lines) + host_disk.SSHD_CONFIG
        self.run(f"printf %s {shlex.quote(text)} >/etc/ssh/sshd_config; sshd -t", "root")
        pid_file = self.path("/run/sshd.pid")
        listener = int(pid_file.read_text())
        self.run(f"kill {listener}", "root")
        wait_until(lambda: not self.path(f"/proc/{listener}").exists(), "sshd to stop")
        self.run("/usr/sbin/sshd -E /var/log/sshd.log", "root")
        self._await_sshd()

    def install_cron(self):
        """Run cron now and at each boot, with none of this machine's own jobs."""
        require(shutil.which("cron", path=SYSTEM_PATH), "this needs cron")
        jobs = "/etc/crontab /etc/cron.d/* /var/spool/cron/crontabs/*"
        self.run(f"rm -f {jobs}; touch /etc/with-cron; cron", "root")

    def sshd_log(self):
        return self.path("/var/log/sshd.log").read_text()

    def reboot(self):
        """Kill every process and start again. Files stay, but for /run and /dev/shm."""
        self.halt()
        self.boot()

    def reset(self):
        """Make the host as new, with the same addresses and host key. A shared home stays."""
        self.halt()
        self._is_cut = False
        if self.disk.exists():
            shutil.rmtree(self.disk)
        key = self._network.folder / f"{self.name}.key"
        if not key.exists():
            call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        host_disk.make_disk(self.disk, self.name, self._homes, self._rack.etc_hosts(), key)
        if not self._rack.shared_homes:
            host_disk.make_home(self._homes, self._rack.public_key)
        if self._rack.image_store.exists():
            call("cp", "-a", f"{self._rack.image_store}/.", self.path("/var/lib/docker"))
        self.boot()

    def boot(self):
        folders = host_disk.python_folders()
        above = {str(parent) for folder in folders for parent in Path(folder).parents}
        above = {path for path in above if not any(map(Path(path).is_relative_to, folders))}
        argv = [
            *("unshare", *_NAMESPACES, "--fork", "--kill-child", "bash", "--norc", _BOOT),
            *(self.disk, self._network.namespace, self.name, f"02:52:00:00:00:{self._number:02x}"),
            *(f"{self.ip}/24", f"{self.ipv6}/64", self.name, self._cgroup, *above),
        ]
        log = self.disk / "boot.log"
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={"PATH": SYSTEM_PATH},
                start_new_session=True,
            )
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self} did not boot: {log.read_text()}")
        self._init = int(line)
        if not self._is_cut:
            self.mend()
        self._await_sshd()
        if self._cgroup:
            wait_until(self._engine_is_up, f"dockerd on {self}")

    def halt(self):
        """Kill every process and unplug the host, until `boot`."""
        if self._process is None:
            return
        if self._init and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._init, signal.SIGKILL)
        self._process.communicate()
        self._process = self._init = None
        self._network.configure(f"link delete {self.name}", check=False)
        if self._cgroup:
            remove_cgroups(self._cgroup)

    def _await_sshd(self):
        pid_file = self.path("/run/sshd.pid")
        wait_until(lambda: pid_file.exists() and pid_file.read_text(), f"sshd on {self}")

    def _engine_is_up(self):
        log = self.path("/var/log/dockerd.log")
        text = log.read_text() if log.exists() else ""
        if "failed to start" in text:
            raise RuntimeError(f"dockerd did not start on {self}: {text}")
        return "API listen on" in text

    def _all_processes(self):
        for folder in self.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                words = (folder / "cmdline").read_bytes().replace(b"\0", b" ").strip()
                if words:
                    name = (folder / "comm").read_text().strip()
                    yield int(folder.name), name, words.decode(errors="replace")


def _home(user):
    return "/root" if user == "root" else f"/home/{user}"
