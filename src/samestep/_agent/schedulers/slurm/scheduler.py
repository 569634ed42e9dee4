"""A job under Slurm. Only its coordinator asks the controller, so the load doesn't grow with the job."""

import os

from samestep._agent.schedulers.base import FailureWarning, Scheduler, location_of
from samestep._agent.schedulers.draining import Drainer
from samestep._agent.schedulers.slurm import console
from samestep._agent.schedulers.slurm.commands import call, drained_nodes
from samestep._agent.schedulers.slurm.drain import SlurmDrain
from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say
from samestep._protocol.messages import Reclaimed
from samestep._rundir.run_directory import RunDirectory


class Slurm(Scheduler):
    reconcile_every_s = 5.0

    def __init__(self) -> None:
        self.node = os.environ["SLURMD_NODENAME"]
        self.location = f"{self.node}/{os.environ['SLURM_JOB_ID']}"
        self._drainer = Drainer(SlurmDrain(self.node))
        self._warning = FailureWarning("training goes on, but for now a drain moves no rank")

    def on_joined(self, run: RunDirectory) -> None:
        console.redirect_to_files(run.path / "logs", self.node)

    def reconcile(self, census: Census) -> dict[str, Reclaimed]:
        with self._warning.tolerated():
            drained = drained_nodes()
            # Its agent stays: a job can't get a node back, and the drain may be lifted.
            return {agent: Reclaimed("is being drained" if _node(agent) in drained else "") for agent in census.names}
        return {}

    def release_nodes(self, census: Census) -> None:
        """A job ends when its batch script does. With that gone, it would keep its nodes until its time is up."""
        jobs = {location_of(agent).partition("/")[2] for agent in census.names} - {""}
        for job in filter(_is_orphaned, jobs):
            say(f"Slurm's job {job} has lost its batch host, so it is cancelled to free its nodes")
            call("scancel", job)

    def on_bad_node(self, reason: str) -> None:
        self._drainer.drain(reason)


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
