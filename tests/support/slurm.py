"""A real Slurm on a rack: host 0 is the login node, and the others compute and run no sshd."""

import os
import shlex
import shutil
from pathlib import Path

import raycluster_sdk
from raycluster_sdk import ClusterConfig
from tests.support.host import wait_until
from tests.support.needs import require
from tests.support.rack_network import SYSTEM_PATH, remove_cgroups

_FREEZER = Path("/sys/fs/cgroup/freezer")
_CONFIG = """\
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
StateSaveLocation=/var/tmp/slurm
SlurmdSpoolDir=/var/tmp/slurm
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MpiDefault=none
KillWait=5
MessageTimeout=60
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=host[1-{last}] CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=120 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Each call of a command is a line in this file.
_CALLS = "/var/tmp/slurm-calls"


class Slurm:
    """`with Slurm(rack) as slurm:`, for a rack with a shared home."""

    def __init__(self, rack):
        self.rack, self.login = rack, rack[0]
        self._cgroup = f"raycluster-test-{rack.network.name}-slurm"

    def __enter__(self):
        for tool in ("slurmctld", "slurmd", "sbatch", "munged"):
            require(shutil.which(tool, path=SYSTEM_PATH), f"Slurm needs {tool}")
        require(_FREEZER.is_dir(), "Slurm without systemd needs the freezer of cgroup v1")
        files = {
            "/etc/slurm/slurm.conf": _CONFIG.format(last=len(self.rack) - 1),
            "/etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "/etc/slurm/gres.conf": "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n",
            "/run/munge.key": os.urandom(64).hex(),
        }
        common = "set -e; mkdir -p /etc/slurm /run/munge /var/tmp/slurm\n"
        common += "".join(f"printf %s {shlex.quote(text)} >{to}\n" for to, text in files.items())
        common += "chmod 600 /run/munge.key\n"
        common += "munged -f --key-file /run/munge.key --log-file /var/log/munged.log"
        common += " --seed-file /run/munge/seed\n"
        self.login.run(f"{common}slurmctld; install -m 666 /dev/null {_CALLS}", "root")
        for name in ("squeue", "srun", "sbatch"):
            text = f'#!/bin/sh\necho {name} "$1" >>{_CALLS}\nexec /usr/bin/{name} "$@"\n'
            path = f"/usr/local/bin/{name}"
            self.login.run(f"printf %s {shlex.quote(text)} >{path}; chmod +x {path}", "root")
        for host in self.rack.hosts[1:]:
            own = _FREEZER / self._cgroup / host.name
            own.mkdir(parents=True, exist_ok=True)
            start = f"kill $(cat /run/sshd.pid); mount --bind {own} {_FREEZER}; slurmd"
            host.run(common + start, "root")
        idle = str(len(self.rack) - 1)
        wait_until(lambda: self.run("sinfo -h -p main -t idle -o %D") == idle, "Slurm's nodes")
        return self

    def __exit__(self, *_):
        for host in self.rack:
            host.halt()
        remove_cgroups(self._cgroup)

    def run(self, command):
        return self.login.run(command).strip()

    def jobs(self):
        """The ids of the jobs that have not ended, by name."""
        return dict(map(str.split, self.run("/usr/bin/squeue -h -o '%j %i'").splitlines()))

    def calls(self):
        """The calls of `squeue`, `srun` and `sbatch` on the login node since the last look."""
        calls = self.login.path(_CALLS).read_text().splitlines()
        self.run(f": >{_CALLS}")
        return [call.split()[0] for call in calls]

    def install_library(self):
        """Put this library in ~/library, for callers on the rack."""
        source = Path(raycluster_sdk.__file__).parent
        shutil.copytree(source, self.login.path("~/library") / source.name)

    def config(self, workers=1, sbatch=None, **keys):
        options = {"time": "30:00", **(sbatch or {})}
        return ClusterConfig.from_dict(
            {
                "cluster_name": self.rack.cluster_name,
                "provider": {"type": "slurm", "login": self.login.ip, "sbatch": options},
                "auth": {"ssh_user": self.rack.user, "ssh_private_key": self.rack.key},
                "min_workers": workers,
                **keys,
            }
        )
