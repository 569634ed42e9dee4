"""What the arms train: for each arm, the module to run, its arguments and its environment."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.megatron.launch import on_cpus
from benchmarks.titan import launch


@dataclass
class Gpt:
    ranks: int = 4
    arguments: list = field(default_factory=list)
    replica_size = 1

    def command(self, arm, replica=0):
        saves = ["--save-at", *sorted({*range(arm.save_every, arm.steps, arm.save_every), *arm.warnings})]
        words = ["benchmarks.workload", "--steps", arm.steps, *self.arguments, *saves * (arm.name == "restart")]
        return words, {"PYTHONPATH": launch.python_path()}


def add_gpt_options(parser):
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, help="of the GPT, in place of each case's own")
    parser.add_argument("--layers", type=int, help="the same")
    parser.add_argument("--no-torchft", action="store_true")


def sized_gpt(options, arguments):
    sizes = {"--width": options.width, "--layers": options.layers}
    return Gpt(options.ranks, [*arguments, *(word for pair in sizes.items() if pair[1] for word in pair)])


@dataclass
class DeepSpeed:
    """The example's GPT under ZeRO."""

    ranks: int
    stage: int
    replica_size = 1

    def command(self, arm, replica=0):
        sizes = ["--width", 128, "--layers", 4, "--batch", 32]
        words = ["benchmarks.zero_workload", "--steps", arm.steps, "--stage", self.stage, *sizes]
        return words, {"PYTHONPATH": launch.python_path()}


@dataclass
class Megatron:
    """Megatron-Core's GPT on CPUs, under its distributed optimizer."""

    ranks: int = 4
    replica_size = 1

    def command(self, arm, replica=0):
        sizes = ["--width", 128, "--layers", 4, "--batch", 8]
        return ["benchmarks.megatron.workload", "--steps", arm.steps, *sizes], on_cpus()


@dataclass
class Llama4:
    """Under HSDP, with the experts spread over each replica's ranks."""

    assets: Path
    ranks: int = 4
    replica_size: int = 2
    on_cpu: bool = True
    arguments: list = field(default_factory=list)

    def command(self, arm, replica=0):
        replicas = self.ranks // self.replica_size
        module = "torchtitan.train"
        settings = {
            "training.steps": arm.steps,
            "training.seq_len": 64,
            "training.local_batch_size": 4,
            "parallelism.data_parallel_replicate_degree": replicas,
            "parallelism.expert_parallel_degree": self.replica_size,
        }
        switches = []
        env = launch.environment("llama4", self.assets, self.on_cpu)
        if arm.name == "restart":
            settings |= {"checkpoint.interval": arm.save_every, "checkpoint.async_mode": "async"}
            switches = ["--checkpoint.enable"]
            env["SAVE_AT"] = " ".join(map(str, arm.warnings))
        elif arm.name == "torchft":
            module = "torchtitan.experiments.ft.train"
            settings |= {
                "parallelism.data_parallel_replicate_degree": 1,
                "fault_tolerance.process_group": "gloo" if self.on_cpu else "nccl",
                "fault_tolerance.process_group_timeout_ms": 2000,
                "fault_tolerance.replica_id": replica,
                "fault_tolerance.group_size": replicas,
                "fault_tolerance.min_replica_size": replicas,
            }
            # Else it writes its loader's place to disk in every step.
            switches = ["--fault_tolerance.enable", "--checkpoint.no-enable-ft-dataloader-checkpoints"]
        words = launch.arguments("llama4", self.assets, "benchmarks.titan.plugin", self.on_cpu)
        words += [word for name, value in settings.items() for word in (f"--{name}", value)]
        return [module, *words, *switches, *self.arguments], env
