"""The GPUs, InfiniBand ports and kernel log of a node that has none."""

import shutil
import subprocess
from pathlib import Path

from tests.hosts import need

FIRST_BUS = 0x18


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(f"{text}\n")
    draft.replace(path)


def address(gpu):
    return f"0000:{FIRST_BUS + gpu:02x}:00"


class Hardware:
    def __init__(self, root, gpus=0, settings="", is_newest=False):
        self.root = Path(root)
        self.variables = {}
        self.config = self.root / "health.toml"
        self.log = self.root / "kern.log"
        self.sysfs = self.root / "sys"
        put(self.log, "[    0.000000] Linux version 6.8.0")
        put(self.config, f"every_s = 0.1\nkernel_log = '{self.log}'\nsysfs = '{self.sysfs}'\n{settings}")
        self.set_port("state", "4: ACTIVE")
        self.set_port("phys_state", "5: LinkUp")
        self.set_port("counters/link_downed", 200)
        if gpus:
            self._install_driver(gpus, is_newest)

    def _install_driver(self, gpus, is_newest):
        need(shutil.which("cc"), "the stand-in for NVIDIA's driver needs a C compiler")
        source = Path(__file__).with_name("nvml.c")
        library = self.root / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", *["-DNEWEST"] * is_newest, "-o", library, source], check=True)
        for gpu in range(gpus):
            self.set_gpu(gpu, bus=FIRST_BUS + gpu)
        visible = ",".join(map(str, range(gpus)))
        self.variables = {
            "LD_LIBRARY_PATH": str(self.root),
            "FAKE_GPUS": str(self.root),
            "CUDA_VISIBLE_DEVICES": visible,
        }

    def set_gpu(self, gpu, **values):
        for name, value in values.items():
            put(self.root / str(gpu) / name, value)

    def send_xid(self, gpu, code):
        """Through NVML alone."""
        number = len(list((self.root / str(gpu)).glob("xid*")))
        self.set_gpu(gpu, **{f"xid{number}": code})

    def set_port(self, name, value):
        put(self.sysfs / "class/infiniband/mlx5_0/ports/1" / name, value)

    def log_xid(self, gpu, code, text="pid='<unknown>', name=<unknown>, something happened"):
        with self.log.open("a") as log:
            log.write(f"[ 4711.000815] NVRM: Xid (PCI:{address(gpu)}): {code}, {text}\n")
