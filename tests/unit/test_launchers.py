"""What `samestep run` takes from other launchers' settings, and what it tells a script under them."""

import os

import pytest

from samestep._cli import accelerate_config, run
from samestep._protocol import rank_variables
from samestep._protocol.errors import UsageError
from samestep._worker import other_launchers

TWO_NODES = {"nodes": 2, "workers": 4, "node_rank": 1, "host": "first", "port": 1234, "backend": "static"}


@pytest.mark.parametrize(
    ("in_file", "flags", "expected", "said"),
    [
        ({"workers": 4}, [], {"nnodes": "1", "nproc_per_node": "4", "rdzv_endpoint": ""}, ""),
        ({"workers": 4}, ["--nproc-per-node=4", "--nnodes=1"], {"nproc_per_node": "4"}, ""),
        ({"workers": 0}, ["--nproc-per-node=3"], {"nproc_per_node": "3"}, ""),
        ({"workers": 4}, ["--nproc_per_node=1"], {"nproc_per_node": "1"}, "overrides the 4 on each node"),
        ({"workers": 4}, ["--nnodes=3"], {"nnodes": "3", "nproc_per_node": "4"}, "overrides num_machines: 1"),
        ({"workers": 4, "starts_one": True}, [], {"nproc_per_node": "1"}, "for more, give --nproc-per-node 4"),
        (TWO_NODES, [], {"nnodes": "2", "nproc_per_node": "4", "rdzv_endpoint": "first:1234", "node_rank": 1}, ""),
        (TWO_NODES, ["--node-rank=0"], {"rdzv_endpoint": "first:1234", "node_rank": 0}, ""),
        (TWO_NODES, ["--master-addr=other"], {"rdzv_endpoint": "", "node_rank": 1}, ""),
        (TWO_NODES, ["--rdzv-backend=kubernetes"], {"rdzv_endpoint": "", "node_rank": 0}, ""),
        (TWO_NODES, ["--nnodes=1"], {"rdzv_endpoint": "", "node_rank": 0}, "overrides num_machines: 2"),
        (TWO_NODES | {"host": ""}, [], {"nnodes": "2", "rdzv_endpoint": "", "node_rank": 0}, ""),
    ],
)
def test_flags_win_over_the_files_counts_and_addresses(in_file, flags, expected, said, monkeypatch, capsys):
    monkeypatch.setattr(accelerate_config, "_ask_accelerate", lambda *_: accelerate_config._AccelerateLaunch(**in_file))
    options, _ = run.parse(run.make_parser(), ["--accelerate-config", "a.yaml", *flags, "train.py"])
    assert {name: getattr(options, name) for name in expected} == expected
    console = capsys.readouterr().err
    assert said in console and console.count("\n") == bool(said)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(UsageError, match="can't read"):
        run.parse(run.make_parser(), ["--accelerate-config", str(tmp_path), "train.py"])


SIZES = {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"}
RANKS = {"RANK": "6", "LOCAL_RANK": "2", "GROUP_RANK": "1"}


def test_only_the_launcher_that_started_the_agent_has_its_variables_set():
    assert rank_variables.translate({"SLURM_JOB_ID": "1"}, SIZES | RANKS) == {}
    assert rank_variables.translate({"OMPI_COMM_WORLD_RANK": "2"}, SIZES | RANKS) == {
        "OMPI_COMM_WORLD_RANK": "6",
        "OMPI_COMM_WORLD_LOCAL_RANK": "2",
        "OMPI_COMM_WORLD_SIZE": "8",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    }
    of_spare = rank_variables.translate({"SLURM_PROCID": "2"}, SIZES)
    assert of_spare["SLURM_TASKS_PER_NODE"] == "4(x2)" and not of_spare.keys() & rank_variables.OF_ONE_RANK


def test_lightnings_slurm_environment_finds_the_rank_on_a_spare_node(monkeypatch):
    from lightning.fabric.plugins.environments import SLURMEnvironment

    of_node = {"SLURM_PROCID": "2", "SLURM_NODEID": "2", "SLURM_NTASKS": "3", "SLURM_NNODES": "3"}
    for name, value in (of_node | rank_variables.translate(of_node, SIZES | RANKS)).items():
        monkeypatch.setenv(name, value)
    slurm = SLURMEnvironment()
    slurm.validate_settings(num_devices=4, num_nodes=2)
    assert (slurm.global_rank(), slurm.local_rank(), slurm.node_rank(), slurm.world_size()) == (6, 2, 1, 8)


@pytest.mark.parametrize(
    ("variables", "lines"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, 1),
        ({"RANK": "1", "WORLD_SIZE": "2"}, 0),
        ({"RANK": "0", "WORLD_SIZE": "1"}, 0),
        ({}, 0),
        ({"RANK": "0", "WORLD_SIZE": "2", "SAMESTEP_DIGESTS": "of a drill"}, 0),
    ],
)
def test_only_the_first_of_several_ranks_says_that_it_is_not_protected(variables, lines, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(other_launchers, "_is_settled", False)
    monkeypatch.setattr(other_launchers.dist, "is_initialized", lambda: False)
    other_launchers.warn_if_unprotected()
    other_launchers.warn_if_unprotected()
    assert capsys.readouterr().err.count("not protected") == lines
