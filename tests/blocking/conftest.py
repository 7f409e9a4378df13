import subprocess
import sys
import textwrap

import pytest

from raycluster_sdk import ClusterConfig, FakeProvider
from raycluster_sdk.blocking import Cluster

_PRELUDE = """
import asyncio, os, signal, sys, threading, time
from raycluster_sdk import ClusterConfig, FakeProvider
from raycluster_sdk.blocking import Cluster, run_job

# A test run in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
config = ClusterConfig.from_dict({"provider": {"type": "fake"}, "min_workers": 1, "max_workers": 2})
fake = FakeProvider()
"""


@pytest.fixture
def fake():
    return FakeProvider()


@pytest.fixture
def config():
    keys = {"min_workers": 1, "max_workers": 4}
    return ClusterConfig.from_dict({"cluster_name": "demo", "provider": {"type": "fake"}, **keys})


@pytest.fixture
def cluster(config, fake):
    with Cluster(config, provider=fake) as cluster:
        cluster.up()
        yield cluster


@pytest.fixture
def script():
    """Run Python with `config` and `fake`. It must end well and silently; returns its lines."""

    def script(code, *arguments):
        # Newer Pythons warn of any fork in a process with threads.
        options = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]
        argv = [sys.executable, *options, "-c", _PRELUDE + textwrap.dedent(code), *arguments]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=240)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
        return done.stdout.splitlines()

    return script
