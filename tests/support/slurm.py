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
ClusterName={name}
SlurmctldHost=host0
SlurmctldPort={port}
SlurmUser=root
StateSaveLocation=/var/tmp/slurm/{name}
SlurmdSpoolDir=/var/tmp/slurm
SlurmctldPidFile=/run/slurmctld-{name}.pid
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MpiDefault=none
KillWait=5
MessageTimeout={patience}
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName={nodes} CPUs=4 RealMemory=8000 Gres=gpu:2 Features=fast
PartitionName=main Nodes=ALL Default=YES MaxTime=120 PriorityTier=1 DefMemPerCPU=500
PartitionName=urgent Nodes=ALL PriorityTier=2 DefMemPerCPU=500
PartitionName=spare Nodes=ALL PriorityTier=1 GraceTime=300 DefMemPerGPU=1500
{more}"""
_ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=host0
"""
_DATABASE = """
mariadb-install-db --no-defaults --user=root --datadir=/var/tmp/db --skip-test-db >/dev/null
setsid mariadbd --no-defaults --user=root --datadir=/var/tmp/db --socket=/run/db.sock \\
    --bind-address=127.0.0.1 --skip-grant-tables --innodb-flush-log-at-trx-commit=0 &
until mariadb --no-defaults -S /run/db.sock -e ''; do sleep 0.2; done
printf '%s\\n' DbdHost=host0 SlurmUser=root StorageType=accounting_storage/mysql \\
    StorageHost=127.0.0.1 LogFile=/var/log/slurmdbd.log >/etc/slurm/slurmdbd.conf
chmod 600 /etc/slurm/slurmdbd.conf
slurmdbd
until sacctmgr -i add cluster test; do sleep 0.2; done
sacctmgr -i add cluster other
"""
# Each call of a command is a line in this file.
_CALLS = "/var/tmp/slurm-calls"


class Slurm:
    """`with Slurm(rack) as slurm:`, for a rack with a shared home.

    With `aliases`, Slurm calls host1 `node1`, which nothing else resolves. With `two_clusters`,
    host2 belongs to the cluster `other`. `patience` is how long a command waits for the controller.
    """

    def __init__(self, rack, *, aliases=False, two_clusters=False, patience=60):
        self.rack, self.login = rack, rack[0]
        self._cgroup = f"raycluster-test-{rack.network.name}-slurm"
        every = f"[1-{len(rack) - 1}]"
        nodes = f"node{every} NodeHostname=host{every}" if aliases else f"host{every}"
        clusters = {"test": "host1", "other": "host2"} if two_clusters else {"test": nodes}
        more = _ACCOUNTING if two_clusters else ""
        self._configs = {
            name: _CONFIG.format(name=name, port=6800 + n, nodes=its, more=more, patience=patience)
            for n, (name, its) in enumerate(clusters.items())
        }

    def __enter__(self):
        several = len(self._configs) > 1
        tools = ("slurmctld", "slurmd", "sbatch", "munged", *("slurmdbd", "mariadbd") * several)
        for tool in tools:
            require(shutil.which(tool, path=SYSTEM_PATH), f"Slurm needs {tool}")
        require(_FREEZER.is_dir(), "Slurm without systemd needs the freezer of cgroup v1")
        files = {
            **{f"/etc/slurm/{name}.conf": text for name, text in self._configs.items()},
            "/etc/slurm/slurm.conf": self._configs["test"],
            "/etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "/etc/slurm/gres.conf": "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n",
            "/run/munge.key": os.urandom(64).hex(),
        }
        common = "set -e; mkdir -p /etc/slurm /run/munge /var/tmp/slurm\n"
        common += "".join(f"printf %s {shlex.quote(text)} >{to}\n" for to, text in files.items())
        common += "chmod 600 /run/munge.key\n"
        common += "munged -f --key-file /run/munge.key --log-file /var/log/munged.log"
        common += " --seed-file /run/munge/seed\n"
        self.login.run(f"{common}install -m 666 /dev/null {_CALLS}{_DATABASE * several}", "root")
        self.start_controllers()
        for name in ("squeue", "srun", "sbatch"):
            text = f'#!/bin/sh\necho {name} "$1" >>{_CALLS}\nexec /usr/bin/{name} "$@"\n'
            path = f"/usr/local/bin/{name}"
            self.login.run(f"printf %s {shlex.quote(text)} >{path}; chmod +x {path}", "root")
        for host in self.rack.hosts[1:]:
            own = _FREEZER / self._cgroup / host.name
            own.mkdir(parents=True, exist_ok=True)
            start = f"kill $(cat /run/sshd.pid); mount --bind {own} {_FREEZER}; slurmd"
            if several and host.name == "host2":
                start = f"cp /etc/slurm/{{other,slurm}}.conf; {start}"
            host.run(common + start, "root")
        count = f"sinfo {'-M all' * several} -h -N -p main -t idle -o idle | grep -c idle; :"
        wait_until(lambda: self.run(count) == str(len(self.rack) - 1), "Slurm's nodes")
        return self

    def start_controllers(self):
        for name in self._configs:
            self.login.run(f"slurmctld -f /etc/slurm/{name}.conf", "root")

    def stop_controllers(self):
        """Jobs run on."""
        self.login.run("kill $(cat /run/slurmctld-*.pid)", "root")
        wait_until(lambda: "slurmctld" not in str(self.login.processes()), "the controller's end")

    def federate(self):
        self.login.run("sacctmgr -i add federation both clusters=test,other", "root")
        wait_until(lambda: "Yes/Yes" in self.run("scontrol show federation"), "the federation")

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
