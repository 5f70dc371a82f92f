"""The processes that a cluster started for one job, and where this one stands among them."""

import math
import os
from dataclasses import dataclass, replace

from lightning_finetune.errors import ConfigError

_PORTS_FOR_STEPS = 1000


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


def find_cluster_task() -> ClusterTask | None:
    """None where this process is alone, or where torchrun has already placed it."""
    if launched_as_rank():
        return None
    if "RANK" in os.environ and _number("WORLD_SIZE", 1) > 1:
        return _pod()
    # A batch script has SLURM_NTASKS too, though it runs once. Only srun counts the tasks of a step.
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1 and not _is_in_slurm_shell():
        return _srun_task()
    if _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        return _mpirun_task()
    return None


def speaks_for_the_job() -> bool:
    """Where a cluster runs the whole command several times, whether this is the first of them."""
    task = find_cluster_task()
    return task.rank == 0 if task else _number("RANK") == _number("NODE_RANK") == 0


def require_variables(names: tuple[str, ...], needed_by: str) -> None:
    if missing := [name for name in names if not os.environ.get(name)]:
        raise ConfigError(
            f"{needed_by} needs the environment variables {', '.join(missing)}.\n"
            "Set them on each node, or start the command with torchrun."
        )


def _pod() -> ClusterTask:
    from lightning.pytorch.plugins.environments import KubeflowEnvironment

    rank, count = _number("RANK"), _number("WORLD_SIZE")
    launcher = f"WORLD_SIZE={count}"
    require_variables(("MASTER_ADDR", "MASTER_PORT"), f"A job of several processes ({launcher})")
    if not 0 <= rank < count:
        raise ConfigError(f"The environment has RANK={rank}, but with {launcher} it must be from 0 to {count - 1}.")
    address, port = KubeflowEnvironment().main_address, _number("MASTER_PORT")
    if "LOCAL_RANK" in os.environ:
        return ClusterTask(launcher, rank, count, address, port, _number("LOCAL_RANK"), per_machine=count)
    return ClusterTask(launcher, rank, count, address, port)


def _is_in_slurm_shell() -> bool:
    """As after `srun --pty bash`. The tasks that such a shell starts inherit the variable, but not the terminal."""
    return "SLURM_PTY_PORT" in os.environ and _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _srun_task() -> ClusterTask:
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    class AnyLayout(SLURMEnvironment):
        def __init__(self) -> None:
            """Lightning's own would refuse `srun --ntasks`, as it needs the same number of tasks on each node."""

    slurm, count = AnyLayout(), _number("SLURM_STEP_NUM_TASKS")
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


def _mpirun_task() -> ClusterTask:
    """Lightning's own environment for it needs mpi4py."""
    require_variables(("MASTER_ADDR", "MASTER_PORT"), "A job under mpirun")
    rank, count, local_rank, per_machine = (
        _number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    return ClusterTask(
        "mpirun", rank, count, os.environ["MASTER_ADDR"], _number("MASTER_PORT"), local_rank, per_machine
    )


def _number(variable: str, default: int = 0) -> int:
    value = os.environ.get(variable) or str(default)
    try:
        return int(value)
    except ValueError:
        raise ConfigError(f"The environment variable {variable} is {value!r}, but it must be a number.") from None
