"""Scripts arrive exactly and privately, and only their own output comes back."""

import random
import shutil

import pytest

from raycluster_sdk.errors import CommandError, ConfigError, UnreachableError
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.script import run_script, stream_script
from raycluster_sdk.runners.streams import Buffer, chunks
from tests.runners.calls import execute
from tests.support.needs import require

AWKWARD = [
    *("", " ", "it's", '"', "\\", "\\\\", "\\'", "!!", "a!b", "$HOME", "`id`", "$(id)", "*", "~"),
    *("{a,b}", "#", "=ls", "%s", "a;b|c&", "(", "-n", "\\n", "\\c", "\\0101"),
]
UNPRINTABLE = ["a\nb\n", "\t\r\x1b", "é漢😀", b"\xff\xfe".decode(errors="surrogateescape")]


async def stream(runner, script, **options):
    out, err = Buffer(), Buffer()
    return await stream_script(runner, "node", script, out, err, **options), out.text(), err.text()


async def test_a_script_gets_its_input_and_is_on_no_command_line(runner):
    data = random.Random(2).randbytes(3_000_000)
    assert await run_script(runner, "node", "copying", "# é\ncat", chunks(data)) == data
    listing = await run_script(runner, "node", "looking", ": hush-hush; ps -ww -o args= -p $$")
    assert b"bash" in listing
    assert b"hush-hush" not in listing


async def test_failures_name_the_node_and_the_step(runner):
    with pytest.raises(CommandError, match=r"(?s)node: trying failed with exit status 4.*oops"):
        await run_script(runner, "node", "trying", "echo oops >&2; exit 4")


async def test_odd_scripts_end_with_their_own_status(runner):
    assert await stream(runner, "") == (0, "", "")
    assert await stream(runner, "# only a comment") == (0, "", "")
    assert await stream(runner, "set -e; false; echo no") == (1, "", "")
    assert await stream(runner, "printf '\\036'; exec false") == (1, "\x1e", "")
    status, _, err = await stream(runner, "if )")
    assert (status in (1, 2), "syntax error" in err) == (True, True)
    status, _, err = await stream(runner, ": hush-hush; kill -KILL $BASHPID")
    assert (status, "hush-hush" in err) == (137, False)
    with pytest.raises(ConfigError, match="NUL"):
        await stream(runner, "echo \0")


async def test_a_background_process_does_not_hold_the_call(runner):
    status, pid, _ = await stream(runner, "sleep 600 & echo $!")
    assert (status, await stream(runner, f"kill {pid}")) == (0, (0, "", ""))


async def test_a_script_that_is_cut_off_is_no_success(runner):
    with pytest.raises(UnreachableError, match="cut off"):
        await stream(runner, "kill -KILL $$")


async def test_marks_are_found_however_the_output_is_split():
    class Dribbling(ProcessRunner):
        async def execute(self, argv, stdin, stdout, stderr):
            def split(sink):
                async def bytewise(chunk):
                    for byte in chunk:
                        await sink(bytes([byte]))

                return bytewise

            return await super().execute(argv, stdin, split(stdout), split(stderr))

    script = "echo before; _rc_open; printf 'a\\036\\036b'; echo c >&2; _rc_close 42; echo after"
    assert await stream(Dribbling(), script, framed=False) == (42, "a\x1e\x1eb", "c\n")


@pytest.mark.parametrize("shell", ["bash", "dash", "zsh", "fish", "tcsh"])
async def test_any_login_shell_passes_arguments_and_scripts_unchanged(rack, connect, shell):
    require(shutil.which(shell), f"{shell} is not installed")
    rack[0].run(f"usermod -s {shutil.which(shell)} {rack.user}", "root")
    runner = connect()
    assert (await run_script(runner, "node", "asking", "echo $SHELL")).endswith(
        b"%s\n" % shell.encode()
    )
    for words in (AWKWARD, AWKWARD + UNPRINTABLE):
        expected = "".join(f"{word}\0" for word in words).encode(errors="surrogateescape")
        assert await execute(runner, "printf", "%s\\0", *words) == (0, expected, b"")
    assert (await execute(runner, "sh", "-c", "kill -TERM $$"))[0] == 143

    rack[0].run(
        "mkdir -p .config/fish; echo 'echo Welcome; ls /missing' |"
        "tee .bashrc .zshenv .cshrc .config/fish/config.fish"
    )
    assert await stream(runner, "echo out; echo err >&2; exit 5") == (5, "out\n", "err\n")


async def test_bashrc_is_read_once(rack, connect):
    rack[0].run("echo 'echo x >>count' >.bashrc")
    assert await run_script(connect(), "node", "counting", "cat count") == b"x\n"


async def test_an_account_without_a_shell_is_named(rack, connect):
    rack[0].run(f"usermod -s /usr/sbin/nologin {rack.user}", "root")
    with pytest.raises(CommandError, match=r"(?s)starting a shell.*not available"):
        await stream(connect(), "true")
