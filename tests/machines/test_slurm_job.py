"""What a job's script tells Ray of its GPUs and its memory."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from raycluster_sdk.runners.script import load_script
from tests.support.needs import require


def value(name, before="", **env):
    script = f'{before}\n{load_script("providers.slurm", "for_ray")}\necho "${{{name}-unset}}"'
    env["PATH"] = os.defpath
    return subprocess.check_output(["bash", "--norc", "-c", script], env=env, text=True).strip()


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine's GPUs are not AMD's")
def test_hip_counts_within_the_gpus_that_slurm_names():
    assert value("HIP_VISIBLE_DEVICES", ROCR_VISIBLE_DEVICES="2,5,7") == "0,1,2"
    assert value("HIP_VISIBLE_DEVICES", ROCR_VISIBLE_DEVICES="2,5", HIP_VISIBLE_DEVICES="1") == "1"
    assert value("HIP_VISIBLE_DEVICES", CUDA_VISIBLE_DEVICES="2") == "unset"


def test_rays_memory_monitor_is_off_in_a_job_with_a_limit_of_its_own():
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    parent = Path(f"/sys/fs/cgroup/memory{own[1] if own else ''}")
    require(own and os.access(parent, os.W_OK), "this needs the memory controller of cgroup v1")
    job = parent / f"raycluster-test-{os.getpid()}"
    (job / "step").mkdir(parents=True)
    name, enter = "RAY_memory_monitor_refresh_ms", f"echo $$ >{job}/step/cgroup.procs"
    try:
        assert value(name, enter) == value(name)
        (job / "memory.limit_in_bytes").write_text("200M")
        assert value(name, enter) == "0"
        assert value(name, enter, **{name: "100"}) == "100"
    finally:
        (job / "step").rmdir()
        job.rmdir()
