"""A host that asks for one-time codes, and a user's ControlMaster connection to one."""

import contextlib
import os
import shlex
import subprocess
from pathlib import Path

from tests.support.host import wait_until
from tests.support.needs import require

_MODULE = "pam_google_authenticator.so"


def ask_for_codes(host, password=None):
    """After the key, or with `password` after that. Returns the codes, each good once."""
    require(any(Path("/usr/lib").glob(f"*/security/{_MODULE}")), f"{_MODULE} is not installed")
    codes = [f"1234567{n}" for n in range(5)]
    secret = "\n".join(["JBSWY3DPEHPK3PXP", '" TOTP_AUTH', *codes])
    host.run(f"umask 077; echo {shlex.quote(secret)} >.google_authenticator")
    pam = "auth required pam_unix.so nodelay\n" * bool(password) + f"auth required {_MODULE}\n"
    pam += "account required pam_permit.so\nsession required pam_permit.so"
    host.run(f"echo {shlex.quote(pam)} >/etc/pam.d/sshd", "root")
    if password:
        host.run(f"echo ops:{shlex.quote(password)} | chpasswd", "root")
    methods = "publickey," * (not password) + "keyboard-interactive"
    host.configure_sshd(
        "UsePAM yes", "KbdInteractiveAuthentication yes", f"AuthenticationMethods {methods}"
    )
    return codes


@contextlib.contextmanager
def control_master(rack, host, code):
    """Log in with ssh, as the user would in a terminal. Yields that process."""
    folder = Path.home() / ".ssh"
    folder.mkdir(exist_ok=True)
    (folder / "config").write_text(
        f"User {rack.user}\nIdentityFile {rack.key}\nStrictHostKeyChecking accept-new\n"
        f"UserKnownHostsFile {folder}/known_hosts\nControlPath {folder}/to-%h\n"
    )
    (typist := folder / "typist").write_text(f"#!/bin/sh\necho {code}")
    typist.chmod(0o700)
    env = {**os.environ, "SSH_ASKPASS": str(typist), "SSH_ASKPASS_REQUIRE": "force"}
    argv = ["ssh", "-F", folder / "config", "-MNn", host.ip]
    with subprocess.Popen(argv, env=env, stderr=subprocess.DEVNULL) as master:
        try:
            wait_until((folder / f"to-{host.ip}").exists, "the master", 30)
            yield master
        finally:
            master.kill()
