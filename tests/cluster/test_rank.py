import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tfspeed.cluster.job import Task
from tfspeed.cluster.launcher.rank import find_rank
from tfspeed.cluster.transport.rendezvous import meet

HOST = socket.gethostname()
apart = partial(Task, on_one_host=False)


def tf_config(cluster, kind, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def srun(nodes, tasks="2(x2),1", **more):
    given = {"PROCID": "3", "STEP_NUM_TASKS": "5", "LOCALID": "1", "NODEID": "1", "JOB_ID": "4007", **more}
    given |= {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": tasks}
    return {f"SLURM_{name}": value for name, value in given.items()}


def mpirun(local_size):
    given = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": str(local_size)}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in given.items()}


@pytest.mark.parametrize(
    ("environment", "chief", "task"),
    [
        ({}, None, None),
        ({"TF_CONFIG": " "}, None, None),
        ({"TF_CONFIG": "{}"}, None, None),
        # sbatch's own shell, outside any srun.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_NODELIST": "a"}, None, None),
        (tf_config({"worker": ["a:1", "b:1", "b:2"]}, "worker", 2), None, apart(2, 3, "a:1", 1, 2)),
        (tf_config({"worker": ["a:1"], "chief": ["[::1]:2"]}, "worker", "0"), None, apart(1, 2, "[::1]:2")),
        (tf_config({"worker": ["a:1"], "chief": ["c:2"]}, "chief", 0), None, apart(0, 2, "c:2")),
        (tf_config({"worker": [f"{HOST}:1", "[::1]:2"]}, "worker", 1), None, Task(1, 2, "127.0.0.1:1", 1, 2)),
        (srun("gpu[08-09,12],cpu3"), None, apart(3, 5, "gpu08:29407", 1, 2)),
        (srun("r[1,3]n[004-005]-ib", NODEID="2", LOCALID="0"), None, apart(3, 5, "r1n004-ib:29407")),
        (srun("first,second"), "x:7", apart(3, 5, "x:7", 1, 2)),
        (srun("only", "5", NODEID="0", LOCALID="3"), None, Task(3, 5, "", 3, 5)),
        (mpirun(4), None, Task(3, 4, "", 1, 4)),
        (mpirun(4), "head:5", Task(3, 4, "127.0.0.1:5", 1, 4)),
        (mpirun(2), "head:5", apart(3, 4, "head:5", 1, 2)),
        ({**srun("b"), **mpirun(2), "SLURM_JOB_NODELIST": "a,b"}, None, apart(3, 4, "a:29407", 1, 2)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "head:5", apart(1, 2, "head:5")),
        ({**srun("b"), "PMI_RANK": "3", "PMI_SIZE": "5"}, None, apart(3, 5, "b:29407", 1, 2)),
    ],
)
def test_a_process_finds_its_place(environment, chief, task):
    assert find_rank(environment, chief) == task


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_CONFIG": "{'cluster': 1}"}, "must be JSON"),
        ({"TF_CONFIG": "[]"}, "must be JSON"),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, "must be JSON"),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}, "worker", 0), "type 'ps'"),
        (tf_config({"worker": ["a:1"]}, "evaluator", 0), "type 'evaluator'"),
        (tf_config({"worker": ["a:1", "b:1"]}, "worker", 2), "number 2 of 2"),
        (tf_config({"worker": ["a", "b"]}, "worker", 0), "HOST:PORT"),
        (mpirun(2), "--chief"),
        (srun("a", PROCID="x"), "SLURM_PROCID must be a whole number"),
        (srun(""), "names no host"),
    ],
)
def test_a_faulty_environment_is_named(environment, message):
    with pytest.raises(ValueError, match=message):
        find_rank(environment)


@pytest.mark.skipif(sys.platform != "linux", reason="several workers on one host need Linux")
def test_two_mpirun_jobs_on_one_host_meet_apart(tmp_path):
    def chiefs_job(job, rank):
        given = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
        environment = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in given.items()}
        team = meet(find_rank({**environment, "PMIX_NAMESPACE": f"{tmp_path}@{job}"}))
        return team.broadcast("the job", job)[0], {address.partition(":")[0] for address in team.addresses}

    # Both chiefs are there before any other worker, and the second job's comes first.
    with ThreadPoolExecutor(4) as pool:
        heard = list(pool.map(chiefs_job, "abba", [0, 0, 1, 1]))
    assert heard == [(job, {"127.0.0.1"}) for job in "abba"]


def test_two_mpirun_jobs_in_one_slurm_allocation_get_different_ports():
    allocation = {**mpirun(2), "SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_ID": "7"}
    first, second = (find_rank({**allocation, "PMIX_NAMESPACE": f"prterun-a-{pid}@1"}) for pid in (11, 12))
    assert first.chief != second.chief
