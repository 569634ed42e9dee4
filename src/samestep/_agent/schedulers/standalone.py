"""How `samestep monitor` takes its node out of service."""

import os
import socket
from collections.abc import Callable

from samestep._agent.schedulers import detection
from samestep._agent.schedulers.draining import LIMIT_VARIABLE, Drainer
from samestep._agent.schedulers.slurm.drain import SlurmDrain


def for_monitor() -> Callable[[str], None]:
    """Outside a job there is no telling whether the cluster wants this, so the limit must be given."""
    if LIMIT_VARIABLE not in os.environ:
        return lambda reason: None
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return Drainer(SlurmDrain(os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0])).drain
    detection.kubernetes_api()
    from samestep._agent.schedulers.kubernetes.api import Api
    from samestep._agent.schedulers.kubernetes.cordon import KubernetesCordon

    drainer = Drainer(KubernetesCordon(Api(), detection.pod_field("NODE_NAME", "spec.nodeName")))
    drainer.await_return_in_background()  # an earlier monitor may have cordoned it
    return drainer.drain
