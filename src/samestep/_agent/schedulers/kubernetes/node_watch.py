"""Watches the pod's node. An eviction that a budget refuses leaves no trace on the pod, so only the node shows it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from lightkube import AsyncClient
from lightkube.resources.core_v1 import Node

from samestep._agent.schedulers.base import FailureWarning
from samestep._agent.schedulers.kubernetes.api import TIMEOUT, Api, Rejected, api_request
from samestep._protocol.messages import Reclaimed

_RENEW_S = 60.0  # a watch on a server that has lost its power would stay silent for ever
_FIRST_RETRY_S = 1.0
_LAST_RETRY_S = 10.0
_TERMINATION_TAINTS = (
    "aws-node-termination-handler/",
    "cloud.google.com/impending-node-termination",
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
)


def drain_cause(node: Node) -> str:
    """Why the cluster wants the node back, or "" if it does not."""
    for taint in (node.spec and node.spec.taints) or []:
        if taint.key.startswith(_TERMINATION_TAINTS):
            return f"has a termination notice ({taint.key})"
    if node.metadata and node.metadata.deletionTimestamp:
        return "is being deleted"
    return "is cordoned" if node.spec and node.spec.unschedulable else ""


async def watch(api: Api, name: str, on_change: Callable[[Reclaimed], None]) -> None:
    warning = FailureWarning(f"training goes on, but for now a cordon of {name} moves no rank")
    expiry = FailureWarning("starting another")  # never cleared: on a busy cluster that is routine
    wait_s = _FIRST_RETRY_S
    while True:
        client = AsyncClient(api.config, timeout=TIMEOUT, trust_env=False)
        try:
            with suppress(TimeoutError), api_request("watch nodes"):
                async with asyncio.timeout(_RENEW_S):
                    # From version 0, each watch begins with the node as the server has it cached.
                    async for _, node in client.watch(Node, fields={"metadata.name": name}, resource_version="0"):
                        warning.clear()
                        wait_s = _FIRST_RETRY_S
                        on_change(Reclaimed(drain_cause(node), is_for_good=True))
        except OSError as error:
            if isinstance(error, Rejected) and error.code == HTTPStatus.GONE:
                expiry.warn(OSError(f"the watch on node {name} has expired"))
            else:
                warning.warn(error)
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LAST_RETRY_S)
        finally:
            await client.close()
