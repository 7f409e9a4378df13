"""The user's job, object and files, and the check that none goes without consent."""

from raycluster_sdk import JobError
from raycluster_sdk.events import ApplyStarted
from tests.support.clusters import eventually, node_ids

HOLDS_AN_OBJECT = """
import sys, time, ray
where = {f"node:{sys.argv[1]}": 0.01}
kept = ray.remote(num_cpus=0, max_retries=0, resources=where)(lambda: bytes(2**20)).remote()
ray.wait([kept], fetch_local=False)
print("held".upper(), flush=True)
time.sleep(10**6)
"""
# Each line that a job wrote, wherever it lies by now: on the host, or in any of its volumes.
FIND = (
    "grep -rhso 'result of round [0-9]* in [a-z]*' /home/*/app"
    " /home/*/.local/share/raycluster_sdk/kept /var/lib/docker/volumes/*/_data; :"
)
# Beside the mount's files, onto one of them, and where Train writes, which only a container has.
WRITE = """mkdir -p ~/app && echo result of round {0} in own >~/app/own-{0}
echo result of round {0} in mounted >>~/app/version
[ ! -d ~/ray_results ] || echo result of round {0} in results >~/ray_results/{0}"""


class Belongings:
    def __init__(self, rack):
        self.rack = rack
        self.job = self.holder = self.head_ip = self.holder_ip = None
        self.files = self._find_files()
        self.plans = []
        # How often something went, rightly.
        self.losses = dict.fromkeys(("jobs", "objects"), 0)

    def note(self, event):
        if isinstance(event, ApplyStarted):
            self.plans.append(event.plan)

    async def add(self, cluster, number, with_job):
        """Write a file on each node, and start a job whose object lies on the last one."""
        await cluster.run_all(WRITE.format(number))
        self.files, self.plans = self._find_files(), []
        if with_job and self.holder is None:
            await self.stop_job(cluster)
            self.holder = (await node_ids(cluster)).popitem()
            nodes = (await cluster.status()).nodes
            self.head_ip = nodes[0].address
            self.holder_ip = next(x.address for x in nodes if x.name == self.holder[0])
            job = await cluster.submit(["python", "-c", HOLDS_AN_OBJECT, self.holder_ip])
            self.job = job.id

            async def is_held():
                assert not (await job.status()).is_terminal, await job.logs()
                return "HELD" in await job.logs()

            await eventually(is_held, 180)

    async def stop_job(self, cluster):
        if self.job is not None:
            job = await cluster.job(self.job)
            await job.stop()
            await job.wait(60)
        self.job = self.holder = None

    async def job_runs(self, cluster):
        try:
            return not (await (await cluster.job(self.job)).status()).is_terminal
        except JobError:
            return False

    async def check_work(self, cluster, struck, *, force):
        """Work goes only with a `struck` host that it ran on, or by `force` as a plan has said."""
        named = [work for plan in self.plans for work in plan.at_risk] if force else []
        story = struck, force, *map(str, self.plans)
        if self.holder and self.holder not in (await node_ids(cluster)).items():
            if struck.isdisjoint((self.head_ip, self.holder_ip)):
                assert self.holder[0] in [x.node for x in named if x.kind == "objects"], story
                self.losses["objects"] += 1
            self.holder = None
        if self.job and not await self.job_runs(cluster):
            if self.head_ip not in struck:
                assert self.job in [work.id for work in named], story
                self.losses["jobs"] += 1
            self.job = self.holder = None

    def check_files(self):
        """No change and no strike may cost the only copy of a file."""
        now = self._find_files()
        assert self.files <= now, (self.files - now, *map(str, self.plans))
        self.files = now

    def _find_files(self):
        return {(host.ip, x) for host in self.rack for x in host.run(FIND, "root").splitlines()}
