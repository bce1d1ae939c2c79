"""Undo Open MPI's default binding, which keeps each rank to one core. Imports no TensorFlow.

That default suits programs with one thread. A binding that the user asked for stays, and so do the limits
that mpirun itself runs under, such as those of `taskset`, a cgroup or a Slurm allocation.
"""

import itertools
import os
import re
from collections.abc import Mapping, Sequence

import psutil

from tfspeed.cluster.transport.team import Team
from tfspeed.machine import cpu

_RANK, _MPI_PREFIXES = "OMPI_COMM_WORLD_RANK", ("OMPI_MCA_", "PRTE_MCA_")
# Open MPI 4 passes its options on in variables. Version 5 has them on mpirun's command line only.
_PLACING_SETTING = re.compile(r"binding_policy|bind_to|cpu_(set|list)|slot_list|rank_?file|cpus_per_")
_PLACING_OPTION = re.compile(r"--?(bind-?to|cpu-(set|list)|rankfile|rf$|cpus-per-)")
_PLACING_WRAPPERS = ("taskset", "numactl", "hwloc-bind")
_PLACING_VALUE = re.compile(r"(^|:)(pe|pe-list)=|(^|=)rankfile\b", re.IGNORECASE)


def release(team: Team) -> bool:
    """Give this process its launcher's cores if the default has left it too few. Return whether so."""
    if _RANK not in os.environ or not hasattr(os, "sched_setaffinity"):
        return False
    command, cores = _launcher()
    # On other hosts than mpirun's, the launcher is a daemon that does not show the options.
    asked = team.gather("the binding", _user_has_bound(os.environ, command))
    if team.broadcast("the binding", any(answer for answer, _ in asked))[0]:
        return False
    # A rank that is bound to a socket keeps its memory near, and has cores enough.
    own = cpu.allowed_cores()
    if len(own) >= len(cores) or len(own) > -(-len(cores) // team.task.local_size):
        return False
    os.sched_setaffinity(0, cores)
    return True


def _user_has_bound(environment: Mapping[str, str], command: Sequence[str]) -> bool:
    """Return whether the user has placed the ranks, by mpirun's `command` or by its variables."""
    settings = {name: environment[name] for name in environment if name.startswith(_MPI_PREFIXES)}
    words = list(itertools.takewhile(lambda word: word != "launch", command))
    return (
        any(map(_PLACING_SETTING.search, [*settings, *words]))
        or any(map(_PLACING_OPTION.match, words))
        or any(os.path.basename(word) in _PLACING_WRAPPERS for word in words)
        or any(map(_PLACING_VALUE.search, [*settings.values(), *words]))
    )


def _launcher() -> tuple[list[str], list[int]]:
    """Find the command and the cores of the nearest ancestor that is not part of this rank.

    There are none if it is hidden, or if a wrapper such as `numactl` has chosen the rank's cores since.
    """
    try:
        for process in psutil.Process().parents():
            if _RANK not in process.environ():
                return process.cmdline(), process.cpu_affinity()
            if process.cpu_affinity() != cpu.allowed_cores():
                break
    except psutil.Error:
        pass
    return [], []
