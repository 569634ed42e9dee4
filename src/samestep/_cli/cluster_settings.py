"""Checks the part of a `run` command line that concerns other nodes."""

import os
import re
from argparse import Namespace

from samestep._agent.cluster.etcd import EtcdClient
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.schedulers import detection
from samestep._agent.schedulers.slurm.scheduler import Slurm
from samestep._protocol.cluster import Address
from samestep._protocol.errors import UsageError
from samestep._rundir.run_directory import RUN_VARIABLE, RUNS
from samestep._transport import addresses

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_LONGEST_DOMAIN = 200


def take_defaults_from_scheduler(options: Namespace) -> None:
    options.run_dir = options.run_dir or os.environ.get(RUN_VARIABLE)
    if options.rdzv_backend == "kubernetes":
        detection.kubernetes_api()
        options.node_name = options.node_name or detection.pod_field("NODE_NAME", "spec.nodeName")
        if count_nodes(options)[1] == 1:
            raise UsageError("--rdzv-backend kubernetes needs --nnodes 2 or more; leave it out for one pod")
    elif detection.is_in_slurm_job():
        options.node_name = options.node_name or os.environ["SLURMD_NODENAME"]
        if _is_left_to_srun(options) and not options.run_dir:
            # A requeued job has the same id, and counts its steps from 0 again.
            options.run_dir = str(RUNS / f"slurm-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}")


def _has_endpoint(options: Namespace) -> bool:
    return bool(options.rdzv_endpoint or options.master_port is not None or options.master_addr != "127.0.0.1")


def _is_left_to_srun(options: Namespace) -> bool:
    """Whether this is one of srun's tasks in a job of several nodes, with no flag that says how they meet."""
    is_task = detection.is_in_slurm_job() and "SLURM_STEP_NUM_TASKS" in os.environ
    is_open = options.rdzv_backend in ("static", "c10d") and not (options.standalone or _has_endpoint(options))
    return is_task and is_open and not options.node_rank and count_nodes(options)[1] > 1


def count_nodes(options: Namespace) -> tuple[int, int]:
    """The least and the most nodes that train."""
    found = re.fullmatch(r"(\d+)(?::(\d+))?", options.nnodes)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise UsageError(f"--nnodes is {options.nnodes!r}; give a number from 1, or MIN:MAX")
    least = int(found[1])
    most = int(found[2] or found[1])
    if least == 1 and most > 1 and (options.standalone or not _has_endpoint(options)):
        return 1, 1
    if options.node_rank < 0 or (options.node_rank and most == 1 and _is_static(options)):
        raise UsageError(f"--node-rank is {options.node_rank}; count from 0, and give --nnodes too")
    return least, most


def _is_static(options: Namespace) -> bool:
    return options.rdzv_backend == "static" and not options.standalone


def node_rank(options: Namespace) -> int | None:
    return options.node_rank if _is_static(options) and not _is_left_to_srun(options) else None


def node_domain(options: Namespace) -> str:
    given = getattr(options, "node_domain", None)  # a drill has no such flag
    name = (given or os.environ.get("SAMESTEP_NODE_DOMAIN", "")).strip()
    if not name.isprintable() or len(name) > _LONGEST_DOMAIN:
        raise UsageError(f"the node's domain is {name!r}; give one line of up to {_LONGEST_DOMAIN} characters")
    return name


def conf(options: Namespace) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in options.rdzv_conf.split(",") if pair.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise UsageError(f"--rdzv-conf is {options.rdzv_conf!r}; give KEY=VALUE pairs, as in join_timeout=900")
    return {key.strip(): value.strip() for key, _, value in pairs}


def spare_nodes(options: Namespace) -> int | None:
    text = conf(options).get("spare_nodes")
    if text is not None and not text.isdecimal():
        raise UsageError(f"spare_nodes in --rdzv-conf is {text!r}; give a number from 0")
    return None if text is None else int(text)


def seconds(options: Namespace, *keys: str, default: float) -> float:
    """The value of the first of these keys that --rdzv-conf has."""
    given = conf(options)
    for key in [key for key in keys if key in given]:
        if not re.fullmatch(r"\d+(\.\d*)?", given[key]):
            raise UsageError(f"{key} in --rdzv-conf is {given[key]!r}; give seconds")
        return float(given[key])
    return default


def endpoint(options: Namespace) -> Address:
    return _parse_endpoint(options, options.rdzv_endpoint.strip())


def _parse_endpoint(options: Namespace, text: str) -> Address:
    default_port = _DEFAULT_PORTS[options.rdzv_backend]
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]+))(?::(\d+))?", text)
    if found:
        host = found[1] or found[2]
        port = int(found[3] or default_port)
    elif text:
        raise UsageError(f"--rdzv-endpoint is {text!r}; give HOST:PORT, with an IPv6 address in brackets")
    elif options.rdzv_backend == "static":
        host = options.master_addr
        port = default_port if options.master_port is None else options.master_port
    else:
        host = "localhost"
        port = default_port
    if not 0 <= port <= 65535:
        raise UsageError(f"the port is {port}; check --rdzv-endpoint and --master-port")
    return host.strip("[]"), port


def rendezvous(options: Namespace) -> Rendezvous:
    if options.standalone:
        raise UsageError("--standalone is for one node; give --rdzv-backend c10d and --rdzv-endpoint HOST:PORT")
    if options.rdzv_backend == "kubernetes":
        return _on_kubernetes(options)
    if _is_left_to_srun(options):
        return _under_srun(options)
    if options.rdzv_backend not in _DEFAULT_PORTS:
        backends = ", ".join([*_DEFAULT_PORTS, "kubernetes"])
        raise UsageError(f"--rdzv-backend is {options.rdzv_backend!r}; use one of {backends}")
    if options.rdzv_backend.startswith("etcd"):
        return _on_etcd(options)
    address = endpoint(options)
    given = conf(options)
    if not address[1]:
        raise UsageError("the endpoint's port is 0, which other nodes can't find; give a fixed one")
    is_static = _is_static(options)
    may_host = not options.node_rank if is_static else given.get("is_host", "1").lower() not in ("0", "false", "no")
    timeout_s = seconds(options, "read_timeout", "join_timeout", "timeout", default=900.0 if is_static else 60.0)
    scheduler = Slurm() if detection.is_in_slurm_job() else None
    return Rendezvous(address, "endpoint", may_host, options.local_addr, timeout_s, None, scheduler)


def _on_etcd(options: Namespace) -> Rendezvous:
    if options.rdzv_id == "none":
        raise UsageError("jobs share an etcd, so each needs its own --rdzv-id")
    given = conf(options)
    members = []
    for text in [text for text in options.rdzv_endpoint.split(",") if text.strip()] or [""]:
        scheme, _, address = text.strip().rpartition("://")  # etcdctl takes URLs
        if scheme and given.setdefault("protocol", scheme).lower() != scheme.lower():
            raise UsageError("--rdzv-endpoint and --rdzv-conf name several protocols; give every member the same")
        members.append(_parse_endpoint(options, address.removesuffix("/")))
    # The name of a member that is down may not resolve, and an address is needed to tell the job's network.
    towards = next(filter(_resolves, members), members[0])
    timeout_s = seconds(options, "read_timeout", "join_timeout", "timeout", default=60.0)
    scheduler = Slurm() if detection.is_in_slurm_job() else None
    return Rendezvous(towards, "etcd", True, options.local_addr, timeout_s, EtcdClient(members, given), scheduler)


def _resolves(address: Address) -> bool:
    try:
        addresses.resolve(address[0])
    except OSError:
        return False
    return True


def _on_kubernetes(options: Namespace) -> Rendezvous:
    from samestep._agent.schedulers.kubernetes.scheduler import Kubernetes

    name = options.rdzv_id
    if name == "none" or not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise UsageError("--rdzv-id names the job's Lease; give up to 63 small letters, digits and hyphens")
    spares = spare_nodes(options)
    may_borrow = conf(options).get("borrow", "1").lower() not in ("0", "false", "no")
    scheduler = Kubernetes(name, spares if may_borrow else None)
    timeout_s = seconds(options, "join_timeout", "timeout", default=options.spare_timeout)
    return Rendezvous(detection.kubernetes_api(), "kubernetes", True, options.local_addr, timeout_s, None, scheduler)


def _under_srun(options: Namespace) -> Rendezvous:
    tasks = int(os.environ["SLURM_STEP_NUM_TASKS"])
    if tasks > int(os.environ.get("SLURM_STEP_NUM_NODES", tasks)):
        raise UsageError("srun has started several tasks on a node; give it --ntasks-per-node=1")
    # A step that is too small to train only lends spares.
    is_first = os.environ.get("SLURM_PROCID") == "0" and tasks >= count_nodes(options)[0]
    towards = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "localhost")
    timeout_s = seconds(options, "join_timeout", "timeout", default=120.0)
    return Rendezvous((towards, 0), "directory", is_first, options.local_addr, timeout_s, None, Slurm())


def token(options: Namespace) -> str | None:
    """The job's secret, or None if it is to come from the run directory."""
    found = os.environ.get("SAMESTEP_TOKEN", "").strip()
    if not found and not options.run_dir:
        raise UsageError(
            "a job of several nodes needs a secret; set the same SAMESTEP_TOKEN on every node, or give all of them one "
            "--run-dir on a shared file system"
        )
    return found or None
