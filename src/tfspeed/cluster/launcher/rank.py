"""Find this process's place in a cluster from its environment. Contacts no other host."""

import contextlib
import ipaddress
import json
import re
import socket
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil

from tfspeed.cluster.job import Task
from tfspeed.cluster.transport.addresses import DEFAULT_PORT, LOOPBACK, join_address, split_address

# For each launcher: the variables with the rank, the size, and the same two within a host.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_RANKS = (_OPEN_MPI, ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"))
# Each of these is the same for all ranks of one mpirun, and another for the next.
_MPI_JOB_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "I_MPI_HYDRA_UUID")


def find_rank(environment: Mapping[str, str], chief: str | None = None) -> Task | None:
    """Return this process's rank, or None outside a cluster. Raise ValueError with a message to show."""
    task = _from_tf_config(environment) or _from_slurm(environment, chief) or _from_mpi(environment, chief)
    if task is None:
        return None
    if not 0 <= task.rank < task.size:
        raise ValueError(f"the environment makes this worker number {task.rank} of {task.size}")
    if task.on_one_host and task.chief:
        return replace(task, chief=join_address(LOOPBACK, split_address(task.chief)[1]))
    return task


def _from_tf_config(environment: Mapping[str, str]) -> Task | None:
    try:
        config = json.loads(environment.get("TF_CONFIG", "").strip() or "{}")
        if not (cluster := config.get("cluster")):
            return None
        others = sorted(cluster.keys() - {"chief", "worker"})
        chiefs = [*cluster.get("chief", [])]
        addresses = chiefs + cluster.get("worker", [])
        kind = config["task"]["type"]
        rank = int(config["task"].get("index", 0)) + len(chiefs) * (kind == "worker")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            'TF_CONFIG must be JSON such as {"cluster": {"worker": ["a:29400", "b:29400"]}, '
            f'"task": {{"type": "worker", "index": 0}}}}; reading it gave {error!r}'
        ) from None
    if others or kind not in cluster:
        raise ValueError(
            f"TF_CONFIG has a task of type {(*others, kind)[0]!r}, and launch trains on a chief and workers "
            "only. A script with its own strategy for other tasks can use `tfspeed run`"
        )
    hosts = [split_address(str(address))[0] for address in addresses]
    if not 0 <= rank < len(hosts):
        raise ValueError(f"TF_CONFIG makes this worker number {rank} of {len(hosts)}; the first is 0")
    if _are_this_host(hosts):
        return Task(rank, len(hosts), addresses[0], rank, len(hosts))
    local_rank, local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    return Task(rank, len(hosts), addresses[0], local_rank, local_size, on_one_host=False)


def _are_this_host(hosts: Sequence[str]) -> bool:
    # One name for all is not enough: it may be that of a host which passes ports on to containers.
    own = {address.address for each in psutil.net_if_addrs().values() for address in each}
    own |= {"localhost", socket.gethostname(), socket.gethostname().partition(".")[0]}

    def is_own(host: str) -> bool:
        with contextlib.suppress(ValueError):
            if (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified:
                return True
        return host in own

    if all(map(is_own, hosts)):
        return True
    with contextlib.suppress(OSError, UnicodeError):
        if len(set(hosts)) == 1:
            return any(is_own(str(found[4][0])) for found in socket.getaddrinfo(hosts[0], None))
    return False


def _from_slurm(environment: Mapping[str, str], chief: str | None) -> Task | None:
    # Only srun sets the step's variables. Under mpirun they describe its daemons, not the ranks.
    under_mpirun = any(names[2] in environment for names in _RANKS)
    if under_mpirun or not {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"} <= environment.keys():
        return None
    rank, size, local_rank, node = (
        _number(environment, f"SLURM_{name}") for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    )
    # Such as "4(x2),3": four tasks on each of two nodes, and three on the next.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(count) for count, times in counts for _ in range(int(times or 1))]
    local_size = per_node[node] if node < len(per_node) else 1
    job_id = f"slurm {environment.get('SLURM_JOB_ID')} {environment.get('SLURM_STEP_ID')}"
    if size == local_size or environment.get("SLURM_STEP_NUM_NODES") == "1":
        return Task(rank, size, chief or "", local_rank, size, job_id=job_id)
    chief = chief or _slurm_chief(environment, "SLURM_STEP_NODELIST", _number(environment, "SLURM_STEP_ID"))
    return Task(rank, size, chief, local_rank, local_size, on_one_host=False, job_id=job_id)


def _slurm_chief(environment: Mapping[str, str], variable: str, step: int) -> str:
    """Return the first host of a list such as "gpu[08-11,15],cpu3", with a port that depends on the job."""
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment.get(variable, ""))
    if not (host := nodes.partition(",")[0]):
        raise ValueError(f"{variable} names no host. Give --chief HOST:PORT")
    job = _number(environment, "SLURM_JOB_ID") + step * 101
    return join_address(host, DEFAULT_PORT + job % 2000)


def _from_mpi(environment: Mapping[str, str], chief: str | None) -> Task | None:
    for names in _RANKS:
        if names[0] in environment:
            rank, size, local_rank, local_size = (_number(environment, name) for name in names)
            job_id = " ".join(environment[name] for name in _MPI_JOB_IDS if name in environment)
            if size in (1, local_size):
                job_id = f"mpi {job_id} {_mpirun_key(environment)}"
                return Task(rank, size, chief or "", local_rank, size, job_id=job_id)
            if chief is None and "SLURM_JOB_NODELIST" in environment:
                # Open MPI starts the ranks on its own host outside any step, and the others in one.
                step = zlib.crc32(job_id.encode()) if job_id else _number(environment, "SLURM_STEP_ID")
                chief = _slurm_chief(environment, "SLURM_JOB_NODELIST", step)
            elif chief is None:
                raise ValueError("mpirun does not say where rank 0 runs. Give its host as --chief HOST:PORT")
            return Task(rank, size, chief, local_rank, local_size or 1, on_one_host=False, job_id=job_id)
    return None


def _mpirun_key(environment: Mapping[str, str]) -> str:
    """Return what tells this host's mpiruns apart, since Open MPI 4's id has 16 bits and MPICH has none."""
    if key := environment.get("OMPI_MCA_orte_precondition_transports"):
        return key
    # MPICH hands each rank a socket, whose other end belongs to the process that started them all.
    with (
        contextlib.suppress(AttributeError, KeyError, OSError, ValueError),
        socket.fromfd(int(environment["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as to_mpirun,
    ):
        return str(struct.unpack("3i", to_mpirun.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    return ""


def _number(environment: Mapping[str, str], name: str) -> int:
    if not (text := environment.get(name, "0").strip()).isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)
