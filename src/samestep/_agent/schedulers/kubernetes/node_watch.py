"""Watches the pod's node. An eviction that a budget refuses leaves no trace on the pod, so only the node shows it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from lightkube import AsyncClient
from lightkube.resources.core_v1 import Node

from samestep._agent.schedulers.base import FailureWarning
from samestep._agent.schedulers.kubernetes.api import TIMEOUT, Api, Rejected, Unreachable, api_request
from samestep._protocol.messages import Reclaimed

_RENEW_S = 60.0  # a watch on a server that has lost its power would stay silent for ever
_FIRST_RETRY_S = 1.0
_LAST_RETRY_S = 10.0
_FIRST_ANSWER_S = 10.0
# By the start of a taint's key: the least time that it leaves the node, if it has a deadline. The first match counts.
_TERMINATION_TAINTS = {
    "node.kubernetes.io/out-of-service": 0.0,
    "cloud.google.com/impending-node-termination": 30.0,
    "aws-node-termination-handler/spot-itn": 120.0,
    "aws-node-termination-handler/asg-lifecycle-termination": 120.0,
    "karpenter.sh/disrupted": 120.0,  # a spot interruption looks like any other disruption
    "aws-node-termination-handler/": None,
    "cloud.google.com/maintenance-window-started": None,
    "ToBeDeletedByClusterAutoscaler": None,
}


def notice_of(node: Node) -> Reclaimed:
    """Why the cluster wants the node back. The cause is "" if it does not."""
    keys = [taint.key for taint in (node.spec and node.spec.taints) or []]
    for start, within_s in _TERMINATION_TAINTS.items():
        for key in keys:
            if key.startswith(start):
                return Reclaimed(f"has a termination notice ({key})", is_for_good=True, within_s=within_s)
    if node.metadata and node.metadata.deletionTimestamp:
        return Reclaimed("is being deleted", is_for_good=True)
    return Reclaimed("is cordoned" if node.spec and node.spec.unschedulable else "", is_for_good=True)


async def read_labels(api: Api, name: str) -> dict[str, str]:
    """From the start of a watch, so that the pod needs no further permission."""
    client = AsyncClient(api.config, timeout=TIMEOUT, trust_env=False)
    try:
        with suppress(TimeoutError), api_request("watch nodes"):
            async with asyncio.timeout(_FIRST_ANSWER_S):
                async for _, node in client.watch(Node, fields={"metadata.name": name}, resource_version="0"):
                    return dict((node.metadata and node.metadata.labels) or {})
        raise Unreachable(f"the Kubernetes API server has not described node {name}")
    finally:
        await client.close()


async def watch(
    api: Api, name: str, on_change: Callable[[Reclaimed], None], on_node: Callable[[Node], None] = lambda _: None
) -> None:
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
                        on_node(node)
                        on_change(notice_of(node))
        except OSError as error:
            if isinstance(error, Rejected) and error.code == HTTPStatus.GONE:
                expiry.warn(OSError(f"the watch on node {name} has expired"))
            else:
                warning.warn(error)
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LAST_RETRY_S)
        finally:
            await client.close()
