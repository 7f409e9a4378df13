"""One round: edit the config, strike with a fault, bring the cluster up, and check everything."""

import asyncio
import contextlib
import os
import random

from raycluster_sdk import ApplyError, Cluster, DisruptionError, RayClusterError
from raycluster_sdk.events import ApplyStarted, Notice
from tests.soak.belongings import Belongings
from tests.soak.second_caller import at_most_one_head, hidden, impatient, meddle
from tests.support.clusters import changed, eventually, node_ids
from tests.support.pool import heads
from tests.support.real import caller, leftovers, raylets

# Leaves a mark if two runs of it ever overlap.
SETUP = "flock -n ~/setup.lock sleep 0.5 || touch ~/overlap"
EDITS = {"none": 2, "workers": 6, "file": 3, "hook": 2, "setup": 3, "labels": 2, "head": 1}
EDITS |= {"mount": 1.5, "persist": 1, "head label": 1.5}
FAULTS = {
    "none": 1,
    "kill the caller": 5,
    "cancel": 3,
    "kill a raylet": 2,
    "kill the gcs": 0.5,
    "reboot": 2,
    "drop ssh": 2,
    "cut a link": 1.5,
    "hide hosts": 2,
    "second caller": 2,
}
KILLS_WORK = ("kill a raylet", "kill the gcs", "reboot", "cut a link")
DOWN_EVERY = 20


def _is_refusal(error):
    causes = error.failed.values() if isinstance(error, ApplyError) else [error]
    return all(isinstance(each, DisruptionError) for each in causes)


class Soak:
    def __init__(self, rack, folder, seed, faults=FAULTS):
        self.rack, self.folder, self.rng, self.faults = rack, folder, random.Random(seed), faults
        self.head, self.workers = 0, [1]
        self.in_containers, self.worker_image = False, None
        self.marks = dict.fromkeys(("hook", "setup", "labels", "head label"), 0)
        self.mounted, self.persistent = True, False
        self.belongings = Belongings(rack)
        self.descriptors = None
        # The addresses of the hosts on which this round's strike may have killed Ray.
        self.struck = set()
        self.downs = 0
        self.supervision = {}
        (folder / "version").write_text("0")

    @property
    def config(self):
        rack, docker = self.rack, None
        if self.in_containers:
            docker = {"image": rack.images.v1, "run_options": rack.images.run_options}
            docker["worker_image"] = self.worker_image
        mounts = {"~/app": {"source": str(self.folder), "on_change": "sync"}}
        config = rack.config(
            self.head,
            self.workers,
            docker=docker,
            auth={"connect_timeout_s": 20},
            file_mounts=mounts if self.mounted else {},
            ray={"persist_head": self.persistent},
            supervise=self.supervision,
            worker_setup_commands=[SETUP, f"echo {self.marks['setup']} >~/setup"],
            worker_groups={"worker": {"labels": {"n": str(self.marks["labels"])}}},
            hooks={"post_start": [f"echo {self.marks['hook']} >~/hook"], "pre_stop": ["true"]},
            update={"lock_timeout_s": 120, "drain_timeout_s": 1},
        )
        return changed(config, head={"labels": {"n": str(self.marks["head label"])}})

    def supervise(self):
        """After every other round, the cluster must then also come back with no caller's help."""
        self.supervision = {"restart": True, "idle_minutes": 60}
        for host in self.rack:
            host.install_cron()

    async def round(self, number):
        """Return the edit and the fault."""
        extra = {"containers": 1.5 * self.rack.docker, "image": 3 * self.in_containers}
        edit, fault = self._pick(EDITS | extra), self._pick(self.faults)
        if number > 1 and number % DOWN_EVERY != 1:
            self._edit(edit, number)
        else:
            edit = "create"
        async with at_most_one_head(self.rack):
            await self._change(number, fault)
            if self.supervision and number % 2 == 0:
                await self._leave_to_supervisors()
        if number % DOWN_EVERY == 0:
            await self.take_down()
        self._check_this_process()
        return edit, fault

    async def _change(self, number, fault):
        belongings = self.belongings
        force, self.struck = await self._review(), set()
        await self._strike(fault, "up", force=force)
        async with Cluster(self.config, on_event=belongings.note) as cluster:
            try:
                await cluster.up(force=force)
            except (DisruptionError, ApplyError) as error:
                # Only a fault can have made the plan grow since its review.
                assert fault in KILLS_WORK and _is_refusal(error), error
                force = True
                await cluster.up(force=True)
            await self._check_running(cluster)
            await belongings.check_work(cluster, self.struck, force=force)
            belongings.check_files()
            if self.mounted:
                await belongings.add(cluster, number, with_job=self.rng.random() < 0.5)
            belongings.plans.clear()

    async def _leave_to_supervisors(self):
        self.belongings.job = self.belongings.holder = None
        async with Cluster(self.config) as cluster:
            before = await node_ids(cluster)
            await self._crash(self.rng.choice([host for host in self.rack if raylets(host)]))

            async def is_back():
                with contextlib.suppress(RayClusterError):
                    return await node_ids(cluster) != before and (await cluster.status()).ready
                return False

            await eventually(is_back, 300)
            await self._check_running(cluster)

    async def _crash(self, host):
        await asyncio.to_thread(host.reboot)

    async def _review(self):
        """Read the plan as a user would, and tell whether it needs force."""
        belongings = self.belongings
        async with Cluster(self.config) as cluster:
            plan = await cluster.plan()
            belongings.plans.append(plan)
            if not (plan.killed_jobs or any(each.kind == "objects" for each in plan.at_risk)):
                return False
            try:
                await cluster.up()
            except (DisruptionError, ApplyError) as error:
                assert _is_refusal(error), error
            else:
                raise AssertionError("work was ended without force")
            assert await belongings.job_runs(cluster)
            assert belongings.holder in (None, *(await node_ids(cluster)).items())
        return True

    async def take_down(self):
        # `down` has no plan to review, and ends all work by definition.
        self.belongings.job = self.belongings.holder = None
        self.downs += 1
        if self.downs % 2 and self.faults.get("hide hosts") and heads(self.rack):
            await self._miss_a_host_in_down()
        else:
            await self._strike(self.rng.choice(["kill the caller", "cancel"]), "down")
        async with Cluster(self.config) as cluster:
            await cluster.down()
            self.belongings.check_files()
            await cluster.down(volumes=True)
        self.belongings.files = set()
        await self._check_clean(self.rack)

    async def _miss_a_host_in_down(self):
        """When the host is back, another caller's watch must start nothing."""
        with hidden([self.rng.choice([host for host in self.rack if raylets(host)])]):
            async with Cluster(impatient(self.config)) as cluster:
                with contextlib.suppress(ApplyError):
                    await cluster.down()
        seen = []
        async with Cluster(self.config, on_event=seen.append) as cluster, cluster.watch(0.5):
            await eventually(
                lambda: any(isinstance(x, Notice) and "taken down" in x.message for x in seen)
            )
        assert not any(isinstance(each, ApplyStarted) for each in seen), seen

    def _others_config(self):
        return self.config

    def _visible_host(self):
        """A host of the cluster, or a new head on a spare one would never hear of the old head."""
        is_moving = heads(self.rack) != [self.rack[self.head].ip]
        return self.rack[self.workers[0]] if is_moving else self.rng.choice(self.rack)

    def _pick(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def _edit(self, edit, number):
        rng = self.rng
        spare = [n for n in range(len(self.rack)) if n not in (self.head, *self.workers)]
        if edit in self.marks:
            self.marks[edit] = number
        elif edit == "file":
            (self.folder / "version").write_text(str(number))
            for old in self.folder.glob("extra-*"):
                old.unlink()
            (self.folder / f"extra-{number}").touch()
        elif edit == "mount":
            self.mounted = not self.mounted
        elif edit == "persist":
            self.persistent = not self.persistent
        elif edit == "containers":
            self.in_containers = not self.in_containers
        elif edit == "image":
            self.worker_image = None if self.worker_image else self.rack.images.v2
        elif edit == "head":
            old, self.head = self.head, rng.choice(spare + self.workers)
            self.workers = [old if n == self.head else n for n in self.workers]
        elif edit == "workers":
            kept = rng.sample(self.workers, rng.randint(0, 1))
            self.workers = kept + rng.sample(spare, rng.randint(1 - len(kept), 1))

    async def _strike(self, fault, call, **arguments):
        running = [host for host in self.rack if raylets(host)]
        wanted = [self.rack[n] for n in (self.head, *self.workers, *self.workers)]
        host = self.rng.choice(running + wanted)
        if fault in KILLS_WORK:
            self.struck.update(heads(self.rack) if fault == "kill the gcs" else [host.ip])
        events, pause = self.rng.randint(1, 12), self.rng.choice([0, 0.01, 0.05, 0.3, 1.5])
        if fault == "kill a raylet":
            host.run("pkill -9 -x raylet", "root", check=False)
        elif fault == "kill the gcs":
            for each in self.rack:
                each.run("pkill -9 -x gcs_server", "root", check=False)
        elif fault == "kill the caller":
            with caller(self.config, call, **arguments) as process:
                await asyncio.to_thread(lambda: [process.stdout.readline() for _ in range(events)])
                await asyncio.sleep(pause)
        elif fault != "none":
            await self._disturb(fault, call, arguments, host, events, pause)

    async def _disturb(self, fault, call, arguments, host, events, pause):
        seen, visible = [], self._visible_host()
        async with Cluster(self.config, on_event=seen.append) as cluster:
            task = asyncio.create_task(getattr(cluster, call)(**arguments))
            while len(seen) < events and not task.done():
                await asyncio.sleep(0.005)
            await asyncio.sleep(pause)
            if fault == "cancel":
                task.cancel()
            elif fault == "second caller":
                await meddle(self._others_config(), seen.append, 2)
            elif fault == "hide hosts":
                await self._partition(visible, seen.append)
            else:
                strike = {"reboot": host.reboot, "drop ssh": host.drop_ssh, "cut a link": host.cut}
                await asyncio.to_thread(strike[fault])
            # Anything but our own errors ends the soak.
            with contextlib.suppress(RayClusterError, asyncio.CancelledError):
                await task
        for event in seen:
            self.belongings.note(event)
        if fault == "cut a link":
            host.mend()

    async def _partition(self, visible, on_event):
        """One more caller lacks some hosts as the first now does, and another sees them all."""
        others = [host for host in self.rack if host is not visible]
        with hidden(self.rng.sample(others, self.rng.randint(1, len(others)))):
            await asyncio.gather(
                meddle(impatient(self.config), on_event, 8),
                meddle(impatient(self._others_config(), through=visible), on_event, 2),
            )

    async def _check_running(self, cluster):
        plan, status = await cluster.plan(), await cluster.status()
        assert not plan and not plan.unreachable, plan
        assert status.ready, status
        members = [self.rack[n] for n in (self.head, *self.workers)]
        assert [node.name for node in status.nodes] == [host.ip for host in members], status
        assert [len(raylets(host)) for host in members] == [1] * len(members)
        # Files that outlived a `down` are the host's own, and stay when the mount goes.
        mounted = "~/app/version" * self.mounted
        results = await cluster.run_all(f"cat {mounted} ~/hook; cat ~/setup; ls ~/overlap; :")
        version = (self.folder / "version").read_text() if self.mounted else ""
        expected = f"{version}{self.marks['hook']}\n"
        for name, result in results.items():
            is_head = name == members[0].ip
            assert "overlap" not in result.stdout, name
            assert result.stdout.startswith(expected), (name, result)
            assert is_head or result.stdout == f"{expected}{self.marks['setup']}\n", (name, result)
        await self._check_clean([host for host in self.rack if host not in members])

    async def _check_clean(self, hosts, *, may_keep=False):
        """A lock whose holder was cut off takes up to 30 s to expire."""
        for host in hosts:
            for _ in range(400):
                found = leftovers(host)
                if may_keep and not host.run("ls ~/.local/state", check=False):
                    found = [each for each in found if not each.endswith("/.local")]
                if not found:
                    break
                await asyncio.sleep(0.1)
            if self.rack.docker:
                found += host.run(
                    "docker ps -aq" + "; docker volume ls -q" * (not may_keep)
                ).split()
            found += host.run("crontab -l", check=False).splitlines()
            assert not found, (host, found)

    def _check_this_process(self):
        assert asyncio.all_tasks() == {asyncio.current_task()}
        descriptors = len(os.listdir("/proc/self/fd"))
        self.descriptors = self.descriptors or descriptors
        assert descriptors <= self.descriptors + 2
