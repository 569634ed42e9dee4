"""Which scheduler started this process."""

import os
from importlib.util import find_spec

from samestep._protocol.errors import UsageError

_CURE = "the chart in deploy/charts/job shows how"


def is_in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" in os.environ


def kubernetes_api() -> tuple[str, int]:
    """Returns the API server's address, after checking that this process can talk to it."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "")
    if not (host and port.isdigit()):
        raise UsageError("--rdzv-backend kubernetes works only in a pod; outside one, use c10d or etcd")
    if not find_spec("lightkube"):
        raise UsageError("Kubernetes needs an extra; add `pip install '.[kubernetes]'` to the image")
    return host, int(port)


def pod_field(variable: str, field: str) -> str:
    value = os.environ.get(variable)
    if not value:
        raise UsageError(f"{variable} is not set; set it from the pod's {field} ({_CURE})")
    return value
