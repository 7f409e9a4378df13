"""Reading what Slurm's commands print."""

import pytest

from raycluster_sdk import ClusterConfig
from raycluster_sdk.providers.slurm.queue import JobId, ending, options_of, parse_queue
from raycluster_sdk.providers.slurm.requests import why_waiting

CONFIG = ClusterConfig.from_dict({"cluster_name": "a", "provider": {"type": "slurm"}})
USUAL = {
    "reason": "None",
    "host": "n1",
    "left": "3:20",
    "limit": "10:00",
    "end": "1200",
    "preempted": "N/A",
    "allocated": "cpu=1",
    "cluster": "x",
    "origin": "NA",
    "siblings": "NA",
}


def row(number, state, node="head", place=".", **fields):
    return f"job|{place}|{number}|{state}|{'|'.join({**USUAL, **fields}.values())}|ray:a:{node}|"


def queue(*lines):
    return parse_queue(CONFIG, "\n".join([*lines, "now|1000"]))


def test_jobs_and_notes():
    found = queue(
        "note|worker-0|7|abc|300|",
        row(9, "PENDING", reason="ReqNodeNotAvail, UnavailableNodes:n[1-2]", left="UNLIMITED"),
        row(5, "RUNNING", left="1-02:03:04", limit="2-00:00:00", allocated="cpu=1,mem=62.50G"),
        row(6, "TIMEOUT", "worker-0"),
        row(7, "RUNNING", "worker-0", allocated="cpu=1,mem=1M,gres/gpumem=9G"),
        row(8, "RUNNING", "b:worker-1"),
    )
    living = found.living()
    numbers = {node: job.id.number for node, job in living.items()}
    assert numbers == {"head": 5, "worker-0": 7, "head@9": 9}
    assert (living["head"].seconds_left, living["head@9"].seconds_left) == (93784, None)
    assert (living["head"].megabytes, living["worker-0"].megabytes) == (64000, 0)
    assert living["head@9"].pending.startswith("ReqNodeNotAvail")
    assert found.notes["worker-0"].is_near_limit(living["worker-0"])
    assert not found.notes["worker-0"].is_near_limit(living["head"])
    assert ending("CANCELLED by 1000") == "it was cancelled, CANCELLED by 1000"


def test_a_preempted_job_has_its_grace_time_left():
    (job,) = queue(row(1, "RUNNING", left="59:57", preempted="990", end="1120")).jobs
    assert (job.is_preempted, job.seconds_left) == (True, 120)


def test_one_number_on_two_clusters_is_two_jobs_and_one_job_under_two_names_is_one():
    found = queue(
        row(1, "RUNNING"), row(1, "RUNNING", place="x"), row(1, "RUNNING", "w-0", "y", cluster="y")
    )
    assert [job.id for job in found.jobs] == [JobId(1), JobId(1, "y")]


def test_a_job_that_a_sibling_took_lives_until_it_is_known_to_have_ended():
    passed_on = row(1, "REVOKED", origin="x", siblings="y")
    for state, ended in (("RUNNING", False), ("CANCELLED", True)):
        (job,) = queue(passed_on, row(1, state, cluster="y", origin="x", siblings="y")).jobs
        assert (job.id, job.has_ended, job.obstacle) == (JobId(1, "y"), ended, "")
    assert (
        "cluster y has the job, and does not answer" in queue(passed_on).living()["head"].obstacle
    )
    assert not queue(row(1, "REVOKED", origin="x", siblings="y", end="900")).living()


NODES = """\
excluded|broken
node|small|idle|4|8000|(null)|old
node|big|drained|64|500000|gpu:a100:4(S:0-1),tmp:100G|new,ib
node|broken|down*|128|900000|(null)|new
"""


@pytest.mark.parametrize(
    ("sbatch", "waits"),
    [
        ({"cpus-per-task": 64}, True),
        ({"cpus-per-t": 65}, False),
        ({"cpus-per-task": 33, "ntasks": 2}, False),
        ({"mem": "400G"}, True),
        ({"mem": "1T"}, False),
        ({"mem-per-cpu": "100G", "cpus-per-task": 8}, False),
        ({"gres": "gpu:4,tmp:50G"}, True),
        ({"gres": "gpu:a100"}, True),
        ({"gres": "gpu:h100:1"}, False),
        ({"gpus": "a100:2", "mem-per-gpu": "200G"}, True),
        ({"gpus-per-node": 5}, False),
        ({"constraint": "ib&(new|old)"}, True),
        ({"constraint": "ib&old"}, False),
        # A node in service seems to fit, so the refusal has another cause.
        ({"sockets-per-node": 9}, False),
    ],
)
def test_a_job_waits_only_if_a_node_that_is_out_of_service_fits_it(sbatch, waits):
    config = ClusterConfig.from_dict({"provider": {"type": "slurm", "sbatch": sbatch}})
    why = why_waiting(options_of(config, None), NODES)
    assert why == "the nodes that fit it are out of service (drained)" * waits
