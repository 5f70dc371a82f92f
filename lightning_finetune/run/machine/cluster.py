"""The processes that a cluster started for one job, and where this one stands among them."""

import math
import os
from dataclasses import dataclass, replace

from lightning_finetune.errors import ConfigError

WAIT_VARIABLE = "LIGHTNING_FINETUNE_WAIT_SECONDS"
_PORTS_FOR_STEPS = 1000
# A process's rank and their count, and the same on its machine: by Open MPI, and by MPICH or Intel MPI.
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class ClusterTask:
    """Lightning is told that each task is a node. So machines may hold unequal numbers of tasks."""

    launcher: str
    rank: int
    count: int
    address: str
    port: int
    # Its place among the tasks that share its machine's devices, and how many those are at most.
    local_rank: int = 0
    per_machine: int = 1


def launched_as_rank() -> bool:
    """Whether torchrun, or our own launcher, started this process."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))


def find_cluster_task(nodes: int = 1) -> ClusterTask | None:
    """None where this process is alone. `nodes` is trainer.num_nodes, for nodes that were started by hand."""
    if launched_as_rank():
        return own_rank() if _number("WORLD_SIZE") > 1 else None
    if "RANK" in os.environ and (pods := _number("WORLD_SIZE", 1)) > 1:
        together = pods if "LOCAL_RANK" in os.environ else 1
        return _task(f"WORLD_SIZE={pods}", "RANK", pods, _number("LOCAL_RANK"), together)
    # mpirun starts its daemons with srun, so its processes inherit the variables of a step that is not theirs.
    if names := next((names for names in _MPI_VARIABLES if all(name in os.environ for name in names)), None):
        rank, count, local_rank, per_machine = names
        if _number(count) > 1:
            return _task("mpirun", rank, _number(count), _number(local_rank), _number(per_machine))
    # A batch script has SLURM_NTASKS too, though it runs once. Only srun counts the tasks of a step.
    # After `srun --pty bash`, the tasks that the shell starts inherit SLURM_PTY_PORT, but not the terminal.
    elif _number("SLURM_STEP_NUM_TASKS", 1) > 1 and not ("SLURM_PTY_PORT" in os.environ and _has_terminal()):
        return _srun_task()
    return _task(f"trainer.num_nodes={nodes}", "NODE_RANK", nodes) if nodes > 1 else None


def own_rank() -> ClusterTask:
    """Of a process that was launched as a rank."""
    return _task("torchrun", "RANK", _number("WORLD_SIZE"), _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE"))


def speaks_for_the_job() -> bool:
    """Where a cluster runs the whole command several times, whether this is the first of them."""
    task = find_cluster_task()
    return task.rank == 0 if task else _number("RANK") == _number("NODE_RANK") == 0


def seconds_to_wait() -> int:
    """For the other tasks to start."""
    return _number(WAIT_VARIABLE, 300)


def _task(launcher: str, rank_variable: str, count: int, local_rank: int = 0, per_machine: int = 1) -> ClusterTask:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", rank_variable) if not os.environ.get(name)]:
        raise ConfigError(
            f"A job of several processes ({launcher}) needs the environment variables {', '.join(missing)}.\n"
            "Set them on each node, or start the command with torchrun."
        )
    rank, port = _number(rank_variable), _number("MASTER_PORT")
    if not 0 <= rank < count:
        raise ConfigError(
            f"The environment has {rank_variable}={rank}, but with {launcher} it must be from 0 to {count - 1}."
        )
    if not 0 < port < 2**16:
        raise ConfigError(f"The environment has MASTER_PORT={port}, but a port is from 1 to 65535.")
    return ClusterTask(launcher, rank, count, os.environ["MASTER_ADDR"], port, local_rank, per_machine)


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _srun_task() -> ClusterTask:
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    # Its constructor would refuse `srun --ntasks`, as Lightning needs the same number of tasks on each node.
    slurm, count = object.__new__(SLURMEnvironment), _number("SLURM_STEP_NUM_TASKS")
    nodes = _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 1))
    # A step may run on some of its job's nodes only.
    step_nodes = "MASTER_ADDR" not in os.environ and os.environ.get("SLURM_STEP_NODELIST")
    address = slurm.resolve_root_node_address(step_nodes) if step_nodes else slurm.main_address
    if "MASTER_PORT" not in os.environ:
        # Lightning stores a port there that follows the job alone, but a job's steps may run at the same time.
        os.environ["MASTER_PORT"] = str(slurm.main_port + _number("SLURM_STEP_ID") % _PORTS_FOR_STEPS)
    task = ClusterTask("srun", slurm.global_rank(), count, address, slurm.main_port)
    own_gpus = os.environ.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2]  # The kind may stand first, as in a100:2.
    if own_gpus != "1":
        return task
    return replace(task, local_rank=slurm.local_rank(), per_machine=math.ceil(count / nodes))


def _number(variable: str, default: int = 0) -> int:
    value = os.environ.get(variable) or str(default)
    try:
        return int(value)
    except ValueError:
        raise ConfigError(f"The environment variable {variable} is {value!r}, but it must be a number.") from None
