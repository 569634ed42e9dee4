"""How `samestep monitor` takes its node out of service, and reaches the pods on it."""

import os
import socket
from collections.abc import Callable
from functools import partial

from samestep._agent.schedulers import detection
from samestep._agent.schedulers.draining import LIMIT_VARIABLE, Drainer
from samestep._agent.schedulers.slurm.drain import SlurmDrain


def report_writers() -> list[Callable[[bytes], None]]:
    """As for a cordon, the limit's variable says that the cluster wants this."""
    if LIMIT_VARIABLE not in os.environ or "KUBERNETES_SERVICE_HOST" not in os.environ:
        return []
    detection.kubernetes_api()
    from samestep._agent.schedulers.kubernetes import monitor_report
    from samestep._agent.schedulers.kubernetes.api import Api

    return [partial(monitor_report.write, Api(), detection.pod_field("NODE_NAME", "spec.nodeName"))]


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
