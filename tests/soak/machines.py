"""The same rounds on a pool and on Slurm, where nodes also gain and lose their machines."""

import asyncio

from tests.soak.rounds import FAULTS, KILLS_WORK, Soak
from tests.support.clusters import changed
from tests.support.pool import claimed, pool_config, pool_files
from tests.support.real import leftovers, raylets

# Nodes may share a home, so each writes below its own folder.
OWN = '"$RAYCLUSTER_NODE"'


class MachineSoak(Soak):
    """Keeps `workers` for its length alone; the provider chooses the hosts."""

    def keys(self):
        setup = f"flock -n {OWN}/soak-lock sleep 0.5 || touch {OWN}/soak-overlap"
        mounts = {"~/app": {"source": str(self.folder), "on_change": "sync"}}
        return {
            "file_mounts": mounts if self.mounted else {},
            "head": {"labels": {"n": str(self.marks["head label"])}},
            "worker_setup_commands": [setup, f"echo {self.marks['setup']} >{OWN}/soak-setup"],
            "worker_groups": {"worker": {"labels": {"n": str(self.marks["labels"])}}},
            "hooks": {"post_start": [f"echo {self.marks['hook']} >{OWN}/soak-hook"]},
            "update": {"lock_timeout_s": 120, "drain_timeout_s": 1},
            "ray": {"persist_head": self.persistent},
            "supervise": self.supervision,
        }

    def _edit(self, edit, number):
        if edit in ("workers", "head"):
            self.workers = [1] if len(self.workers) == 2 else [1, 2]
        else:
            super()._edit(edit, number)

    async def _check_running(self, cluster):
        plan, status = await cluster.plan(), await cluster.status()
        assert not plan and not plan.unreachable, plan
        assert status.ready and len(status.nodes) == len(self.workers) + 1, status
        assert sorted(node.machine for node in status.nodes) == sorted(self.held()), status
        assert sum(len(raylets(host)) for host in self.rack) == len(status.nodes)
        results = await cluster.run_all(
            f"cat ~/app/version; cd {OWN}; cat soak-hook soak-setup; ls soak-overlap; :"
        )
        version = (self.folder / "version").read_text() if self.mounted else ""
        for name, result in results.items():
            setup = "" if name == "head" else f"{self.marks['setup']}\n"
            expected = f"{self.marks['hook']}\n{setup}"
            # A host that was given back keeps the files that were mounted there.
            assert result.stdout.startswith(version), (name, result)
            assert result.stdout.endswith(expected), (name, result)

    async def take_down(self):
        await super().take_down()
        assert self.held() == []


class PoolSoak(MachineSoak):
    @property
    def config(self):
        return pool_config(
            self.rack, len(self.workers), auth={"connect_timeout_s": 20}, **self.keys()
        )

    def held(self):
        return claimed(self.rack)

    def _others_config(self):
        """It lists the hosts that the cluster has, and only some of the rest."""
        held = self.held()
        order = [n for n, x in enumerate(self.rack) if x.ip in held or self.rng.random() < 0.6]
        return (
            changed(self.config, provider={"hosts": [self.rack[n].ip for n in order[::-1]]})
            if held
            else self.config
        )

    def _visible_host(self):
        return self.rng.choice(self.rack)

    async def take_down(self):
        await super().take_down()
        assert pool_files(self.rack) == []


class SlurmSoak(MachineSoak):
    def __init__(self, slurm, folder, seed):
        # A reboot stands for the loss of a job here, since the rack would not restart Slurm.
        super().__init__(slurm.rack, folder, seed, {**FAULTS, "cut a link": 0, "hide hosts": 0})
        self.slurm, self.minutes = slurm, 100

    @property
    def config(self):
        keys = self.keys()
        keys["worker_groups"]["worker"]["sbatch"] = {"time": self.minutes}
        return self.slurm.config(len(self.workers), {"mem": "3G", "time": 120}, **keys)

    def held(self):
        return [f"job {number}" for number in self.slurm.run("squeue -h -o %i").split()]

    def _edit(self, edit, number):
        if edit == "head":
            self.minutes = 100 + (self.minutes + 1) % 20
        else:
            super()._edit(edit, number)

    async def _strike(self, fault, call, **arguments):
        if fault in KILLS_WORK:
            self.struck.update(host.ip for host in self.rack)
        if fault in ("kill a raylet", "kill the gcs"):
            program = "raylet" if fault == "kill a raylet" else "gcs_server"
            self.rng.choice(self.rack[1:]).run(f"pkill -9 -nx {program}", "root", check=False)
        elif fault == "reboot":
            if jobs := sorted(self.slurm.jobs().values()):
                self.slurm.run(f"scancel {self.rng.choice(jobs)}")
                await asyncio.sleep(self.rng.choice([0, 2]))
        else:
            await super()._strike(fault, call, **arguments)

    async def _crash(self, host):
        """A job would not outlive its host."""
        for pid, line in host.processes().items():
            if "raylet/raylet " in line or "gcs/gcs_server " in line:
                host.run(f"kill -KILL {pid}", "root", check=False)

    async def _disturb(self, fault, call, arguments, host, events, pause):
        await super()._disturb(fault, call, arguments, self.slurm.login, events, pause)

    async def _check_clean(self, hosts):
        """Slurm's own daemons stay."""
        for _ in range(400):
            found = [line for host in hosts for line in leftovers(host) if "ray" in line]
            if not (found := found or self.slurm.run("ls -d ~/.local/state 2>/dev/null; :")):
                break
            await asyncio.sleep(0.1)
        assert not found, found
