"""Runs `accelerate launch` up to the point where it would start the workers, and writes down what it would give them.

This is a program of its own, since it imports torch. Its arguments are the config file, a file for the answer, and the
numbers of nodes and of workers on each, or 0 to take them from the config.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def plan_launch(config_file: str, nodes: int, workers: int) -> dict[str, Any]:
    inherited = dict(os.environ)
    launch: Any = import_module("accelerate.commands.launch")
    environments: Any = import_module("accelerate.utils.launch")
    torchrun: Any = import_module("torch.distributed.run")
    config = launch.load_config_from_file(config_file)
    if config.compute_environment != "LOCAL_MACHINE" or config.distributed_type == "XLA":
        raise ValueError("samestep can't start a job on SageMaker or on TPUs")
    if config.num_machines < 1 or (config.num_processes > 0 and config.num_processes % config.num_machines):
        raise ValueError("num_processes counts the processes of all machines, so it must be a multiple of num_machines")
    file_workers = max(config.num_processes, 0) // config.num_machines
    if not (workers or file_workers):
        raise ValueError("it has no num_processes, so give --nproc-per-node")
    answer = {
        "nodes": config.num_machines,
        "workers": file_workers,
        "node_rank": int(config.machine_rank),
        "host": config.main_process_ip or "",
        "port": int(config.main_process_port or 29500),
        "backend": config.rdzv_backend or "static",
    }

    def note(variables: Any) -> None:
        answer["variables"] = {name: value for name, value in variables.items() if inherited.get(name) != value}

    def in_place_of_one_process(arguments: Any) -> None:
        answer["starts_one"] = arguments.mpirun_hostfile is None
        arguments.mpirun_hostfile = None
        note(environments.prepare_simple_launcher_cmd_env(arguments)[1])

    torchrun.run = lambda _: note(os.environ)
    launch.simple_launcher = in_place_of_one_process
    environments.is_port_in_use = lambda *_: False  # the job's ports are samestep's to choose
    nodes = nodes or config.num_machines
    flags = {
        "config_file": config_file,
        "num_machines": nodes,
        "num_processes": nodes * (workers or file_workers),
        "main_process_ip": "127.0.0.1",
        "main_process_port": 29500,
        "deepspeed_multinode_launcher": "standard",  # the others would log in to the nodes
    }
    sys.argv[1:] = [*(f"--{name}={value}" for name, value in flags.items()), "unused.py"]
    launch.launch_command(launch.launch_command_parser().parse_args())
    return answer


def main() -> None:
    config_file, answer_file, nodes, workers = sys.argv[1:]
    try:
        answer = plan_launch(config_file, int(nodes), int(workers))
    except ModuleNotFoundError as error:
        answer = {"error": f"{error.name} is not installed"}
    except (AttributeError, TypeError) as error:  # Accelerate takes the file's structure on trust
        answer = {"error": f"Accelerate can't use it ({error}); `accelerate config` writes such a file"}
    except Exception as error:
        answer = {"error": " ".join(str(error).split())}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
