"""The supervisor's own parts: what it imports, how it is called, and how it runs scripts."""

import ast
import socket
import sys
import time

from raycluster_sdk.node.supervising import _sources
from raycluster_sdk.supervisor import wire
from raycluster_sdk.supervisor.scripts import Script


def test_it_needs_only_what_is_sent_and_the_standard_library_of_python_3_8():
    sent = {path.removesuffix(".py").replace("/", ".") for path in _sources()}
    for text in _sources().values():
        for node in ast.walk(ast.parse(text, feature_version=(3, 8))):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            for name in names:
                assert name in sys.stdlib_module_names or {name, f"{name}.__init__"} & sent


def test_a_worker_finds_its_own_head_among_others_and_tells_them_nothing():
    heard = []
    stranger, other, ours = (wire.listen("127.0.0.1", [0]) for _ in range(3))
    ports = [each.getsockname()[1] for each in (other, ours)]
    with stranger, other, ours:
        wire.serve(other, "theirs", lambda call, _: heard.append(call))
        wire.serve(ours, "ours", lambda call, address: {**call, "from": address})
        caller = wire.Caller("127.0.0.1", ports, "ours")
        assert caller.call({"node": "a"}) == {"node": "a", "from": "127.0.0.1"}
        with socket.create_connection(("127.0.0.1", ports[1])) as link:
            link.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert link.makefile("rb").read().count(b"\n") == 1
        assert caller.call({})
        assert wire.Caller("127.0.0.1", ports, "wrong").call({}) is None
        assert not heard


def test_a_script_is_done_although_what_it_started_holds_its_output():
    began = time.monotonic()
    script = Script("sleep 2 & echo it\\'s $((6 * 7)); exit 3")
    assert (script.wait(10, lambda: True), script.output) == (3, b"it's 42\n")
    assert time.monotonic() - began < 1.9


def test_a_script_that_is_no_longer_wanted_sees_its_input_close(tmp_path):
    script = Script(f"read -r _; : >{tmp_path}/closed")
    assert script.wait(10, lambda: False) is None
    assert (tmp_path / "closed").exists()
