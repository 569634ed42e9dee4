"""A Slurm cluster whose nodes are test hosts, and a job that is submitted to it."""

import os
import shutil
import socket
import sys
from pathlib import Path

from tests.clusters.machines import PATH, ScheduledJob, Site, need_programs
from tests.harness import ROOT, SCRIPTS, wait_until

EXAMPLES = ROOT / "deploy" / "slurm"


class Slurm(Site):
    def __init__(self, folder, racks):
        """`racks` has the hosts under each leaf switch."""
        need_programs("munged", "slurmctld", "slurmd", "sbatch")
        super().__init__(folder, "".join(sorted("".join(racks.values()))))
        self.racks = racks
        self.variables |= {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{Path(sys.executable).parent}:{PATH}"}

    def build(self):
        folder = self.folder
        hosts = self.network.hosts
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}({self.address})",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",  # and so long a requeued job waits
            "StateSaveLocation": folder / "state",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "MailProg": "/bin/true",
            "PropagateResourceLimits": "NONE",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,bf_interval=1",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SlurmdTimeout": 10,
            "MessageTimeout": 5,
            "KillWait": 120,
            "ReturnToService": 2,
            "TopologyPlugin": "topology/tree",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"NodeName={host} NodeAddr={self.network.address(host)} CPUs=1" for host in hosts]
        lines += [
            "PartitionName=low Nodes=ALL PriorityTier=1 PreemptMode=CANCEL",
            "PartitionName=main Nodes=ALL PriorityTier=2 Default=YES",
            "PartitionName=urgent Nodes=ALL PriorityTier=3 PreemptMode=OFF",
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        switches = [f"SwitchName={rack} Nodes={','.join(nodes)}" for rack, nodes in self.racks.items()]
        switches.append(f"SwitchName=spine Switches={','.join(self.racks)}")
        (folder / "topology.conf").write_text("\n".join(switches) + "\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(64))
        files = [
            f"--{flag}={folder}/munge.{flag.removesuffix('-file')}" for flag in ("key-file", "pid-file", "seed-file")
        ]
        self.start("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged")
        self.start_controller()
        self.add_nodes(*hosts)

    def start_controller(self):
        (self.folder / "state").mkdir(exist_ok=True)
        self.start("controller", "slurmctld", "-D")

    def add_nodes(self, *hosts):
        for host in hosts:
            (self.folder / f"spool-{host}").mkdir(exist_ok=True)
            self.boot(host, "sh", "-c", 'slurmd -D -N "$0" & wait', host)
        wait_until(lambda: set(hosts) <= self.nodes("idle", "--responding"), "the nodes", every_s=0.3)

    def nodes(self, state, *more):
        return set(self.call("sinfo", "-hN", "-o%N", f"--states={state}", *more, check=False).stdout.split())

    def submit(self, *arguments, **options):
        return self.call("sbatch", "--parsable", *arguments, **{"cwd": self.folder, **options}).strip()

    def field(self, job, name):
        return self.call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:100").strip()

    def await_state(self, job, state):
        wait_until(lambda: self.field(job, "State") == state, f"job {job} to be {state}", every_s=0.3)


def stand_in_for_pyxis(folder):
    """Returns a PATH whose `srun` writes down Pyxis's options, and hides Slurm's commands from the tasks."""
    image = folder / "image"
    image.mkdir()
    (image / "samestep").symlink_to(Path(sys.executable).with_name("samestep"))
    srun = folder / "host" / "srun"
    srun.parent.mkdir()
    srun.write_text(f"""#!/bin/bash
for word; do
    case $word in
        --container-*) echo "$word" >>{folder}/container-options ;;
        samestep) words+=({shutil.which("env")} PATH={image} samestep) ;;
        *) words+=("$word") ;;
    esac
done
exec {shutil.which("srun", path=PATH)} "${{words[@]}}"
""")
    srun.chmod(0o755)
    return f"{srun.parent}:{PATH}"  # and the host has no samestep


class Batch(ScheduledJob):
    def __init__(self, out, cluster, script, *arguments, nodes, gate=None, plan=()):
        super().__init__(out, nodes, gate, plan)
        self.cluster = cluster
        self.command = [SCRIPTS / script, *arguments]
        self.ids = []

    def submit(self, *arguments):
        self.ids.append(self.cluster.submit(*arguments, cwd=self.out, env=self.variables))
        return self.ids[-1]

    def use_run(self, name):
        self.run = type(self.run)(self.out / "samestep-runs" / name)

    def __exit__(self, kind, *_):
        if kind:
            print(self.console, self.cluster.call("squeue", "--states=all", check=False).stdout)
        self.cluster.call("scancel", *self.ids, check=False)

    @property
    def console(self):
        paths = [*sorted(self.out.glob("slurm-*.out")), *sorted(self.run.path.glob("logs/*.err"))]
        return "".join(f"--- {path.name}\n{path.read_text()[:100_000]}" for path in paths)
