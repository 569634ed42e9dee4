"""What a job reads from Slurm's variables and from its batch script's files. tests/clusters has a real Slurm."""

import os

import pytest

from samestep._agent.schedulers.slurm import console, drained_nodes
from samestep._agent.schedulers.slurm.scheduler import Slurm
from samestep._cli import cluster_settings, run
from samestep._coordinator.core.departures import Census
from samestep._protocol.errors import UsageError
from samestep._rundir.run_directory import RunDirectory


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """As in a container, where there is no sinfo."""
    for name, value in {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "gpu.07", "PATH": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(console, "redirect_to_files", lambda *_: None)
    scheduler = Slurm()
    scheduler.on_joined(RunDirectory(tmp_path))
    return scheduler


@pytest.mark.parametrize(
    ("address", "domain"),
    [
        ("spine.leaf3.gpu.07", "leaf3"),
        ("spine[1-2].leaf[3-4].gpu.07", "leaf[3-4]"),
        ("block2.gpu.07", "block2"),
        ("..gpu.07", ""),  # the node is under no switch
        ("gpu.07", ""),
        ("", ""),
    ],
)
def test_the_domain_is_the_last_part_of_the_address_before_the_node(slurm, monkeypatch, address, domain):
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
    assert slurm.find_domain() == domain


def test_the_flag_for_a_domain_outranks_the_variable(monkeypatch):
    def domain(*flags):
        return cluster_settings.node_domain(run.make_parser().parse_args(flags))

    monkeypatch.setenv("SAMESTEP_NODE_DOMAIN", "rack 1\r\n")
    assert (domain(), domain("--node-domain", "rack2")) == ("rack 1", "rack2")
    with pytest.raises(UsageError, match="one line"):
        domain("--node-domain", "a\nb")


def test_a_container_learns_of_drains_from_the_batch_script_and_says_when_it_cannot(
    slurm, tmp_path, monkeypatch, capsys
):
    def notices():
        census = Census({f"id@{node}/7": node for node in "abcd"}, frozenset(), frozenset(), frozenset(), 4, True)
        return [(bool(notice.cause), notice.may_stay) for notice in slurm.reconcile(census).values()]

    assert notices() == [] and "there is no sinfo here" in capsys.readouterr().err
    copy = tmp_path / "slurm" / "drains"
    copy.parent.mkdir()
    copy.write_text("a draining a new kernel\nb draining samestep: GPU 0 is lost\nc failing* its fan\n")
    assert notices() == [(True, True), (True, False), (True, False), (False, False)]
    monkeypatch.setattr(drained_nodes, "_COPY_STALE_S", -1)
    assert notices() == [] and "no longer updates" in capsys.readouterr().err
    os.utime(copy, (1, 1))  # the file server's clock is far off
    assert len(notices()) == 4


def test_the_last_agents_status_counts_unless_the_job_has_finished(slurm, tmp_path):
    for status, written in [(1, "1\n"), (75, "75\n"), (0, "0\n"), (1, "0\n")]:
        slurm.on_exit(status)
        assert (tmp_path / "slurm" / "exit-status").read_text() == written
