"""What Ray's log folders say of a job whose driver ran on a worker."""

from raycluster_sdk import JobStatus
from raycluster_sdk.model.kept_jobs import KeptJob, merge_jobs

CUT = KeptJob(id="far", started=1, status=JobStatus.FAILED, entrypoint="run", interrupted=True)


def test_a_workers_exit_code_ends_a_job_that_its_crashed_head_last_saw_pending():
    exited, log = (
        KeptJob(id="far", started=5, exit_code=0),
        KeptJob(id="far", started=5, log_size=3),
    )
    for order in ([CUT, exited, log], [exited, log, CUT], [log, exited, CUT]):
        job = merge_jobs(order)["far"]
        assert (job.status, job.interrupted) == (JobStatus.SUCCEEDED, False)
        assert (job.entrypoint, job.log_size) == ("run", 3)


def test_a_job_that_we_cut_short_may_be_run_again():
    doomed = KeptJob(id="far", started=1, status=JobStatus.FAILED, interrupted=True, doomed=True)
    assert merge_jobs([doomed, KeptJob(id="far", started=5, exit_code=1)])["far"].interrupted
