"""A job under Slurm. Only its coordinator asks the controller, so the load doesn't grow with the job."""

import os

from samestep._agent.schedulers.base import FailureWarning, Scheduler, location_of
from samestep._agent.schedulers.draining import Drainer
from samestep._agent.schedulers.slurm import console
from samestep._agent.schedulers.slurm.commands import call
from samestep._agent.schedulers.slurm.drain import SlurmDrain, is_ours
from samestep._agent.schedulers.slurm.drained_nodes import NodeDrain, SinfoCopy, ask_sinfo, has_slurm_commands
from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say
from samestep._protocol.messages import Reclaimed
from samestep._rundir.run_directory import RunDirectory, write_atomically


class Slurm(Scheduler):
    reconcile_every_s = 5.0

    def __init__(self) -> None:
        self.node = os.environ["SLURMD_NODENAME"]
        self.location = f"{self.node}/{os.environ['SLURM_JOB_ID']}"
        self._drainer = Drainer(SlurmDrain(self.node))
        self._warning = FailureWarning("training goes on, but for now a drain moves no rank")

    def find_domain(self) -> str:
        """The node's block or leaf switch. slurmd gives each task the path to its node, as in "spine.leaf3.gpu-07"."""
        address = os.environ.get("SLURM_TOPOLOGY_ADDR", "")
        above, found, _ = address.rpartition(f".{self.node}")  # a node's name may have dots
        return above.rpartition(".")[2] if found else ""

    def on_joined(self, run: RunDirectory) -> None:
        self._files = run.path / "slurm"  # shared with the batch script
        self._list_drains = ask_sinfo if has_slurm_commands() else SinfoCopy(self._files / "drains").read
        console.redirect_to_files(run.path / "logs", self.node)

    def on_exit(self, status: int) -> None:
        """Tells the batch script, since srun's status hides it. The last agent to exit has the job's own status."""
        path = self._files / "exit-status"
        with FailureWarning("the batch script will go by srun's status").tolerated():
            self._files.mkdir(exist_ok=True)
            if not (path.exists() and path.read_bytes() == b"0\n"):  # a finished job stays finished
                write_atomically(path, b"%d\n" % status)

    def reconcile(self, census: Census) -> dict[str, Reclaimed]:
        with self._warning.tolerated():
            drained = self._list_drains()
            return {agent: _notice(drained.get(_node(agent))) for agent in census.names}
        return {}

    def release_nodes(self, census: Census) -> None:
        """A job ends when its batch script does. With that gone, it would keep its nodes until its time is up."""
        if not has_slurm_commands():
            return  # in a container
        jobs = {location_of(agent).partition("/")[2] for agent in census.names} - {""}
        for job in filter(_is_orphaned, jobs):
            say(f"Slurm's job {job} has lost its batch host, so it is cancelled to free its nodes")
            call("scancel", job)

    def on_bad_node(self, reason: str) -> None:
        self._drainer.drain(reason)


def _notice(drain: NodeDrain | None) -> Reclaimed:
    """The agent stays in any case: a job can't get a node back, and the drain may be lifted."""
    if drain is None:
        return Reclaimed("")
    if drain.is_failing or is_ours(drain):
        return Reclaimed("is being drained as faulty")
    return Reclaimed("is being drained", may_stay=True)  # a drain lets running jobs finish


def _node(agent: str) -> str:
    return location_of(agent).partition("/")[0]


def _is_orphaned(job: str) -> bool:
    """Whether the job has lost its batch host, and no step runs in it but ours."""
    squeue = ("squeue", "--noheader", f"--jobs={job}")
    match call(*squeue, "--states=running", "--Format=BatchFlag:12,BatchHost:256").split():
        case [is_batch, host] if is_batch != "0" and not call(*squeue, f"--nodelist={host}").strip():
            steps = call(*squeue, "--steps", "--format=%i").split()
            return sum(step.rpartition(".")[2].isdigit() for step in steps) <= 1
    return False
