"""What a run makes of a cluster's variables and of the GPUs that it is shown."""

import warnings

import pytest
import torch
from torch import nn

from lightning_finetune import ConfigError
from lightning_finetune.run.machine import MachineSettings
from lightning_finetune.run.machine.cluster import find_cluster_task
from lightning_finetune.run.machine.devices import Hardware, choose_hardware, choose_precision, require_precision
from lightning_finetune.torchscript import access
from lightning_finetune.unpadding.attention import attend_flash, kernels_for

V100, T4, A100 = (7, 0), (7, 5), (8, 0)
MEETING = {"MASTER_ADDR": "first", "MASTER_PORT": 1234}
MPI_TASK = {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}
OPEN_MPI = MEETING | {f"OMPI_COMM_WORLD_{name}": value for name, value in MPI_TASK.items()}
MPICH = MEETING | {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}


def srun(tasks, nodes, rank, local_rank):
    job = {"SLURM_JOB_ID": 7, "SLURM_NODELIST": "gpu[01-08]", "SLURM_STEP_NODELIST": "gpu[03-04]", "SLURM_NNODES": 8}
    step = {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": nodes}
    return job | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank}


def asking_for(accelerator="auto", devices="auto", num_nodes=1):
    return MachineSettings(accelerator, devices, num_nodes, strategy="auto", precision="auto")


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus, variables=None, built=("sm_75", "sm_80"), **trainer):
        monkeypatch.setattr("os.environ", {name: str(value) for name, value in (variables or {}).items()})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: gpus[index])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        asked = asking_for(**trainer)
        return choose_hardware(asked, find_cluster_task(asked.num_nodes))

    return set_up


@pytest.mark.parametrize(
    ("variables", "gpus", "trainer", "devices", "nodes"),
    [
        pytest.param(srun(8, 2, 6, 2), 4, {}, [2], 8, id="a task per GPU"),
        pytest.param(srun(8, 2, 6, 2), 4, {"devices": 4, "num_nodes": 2}, [2], 8, id="with Lightning's usual keys"),
        pytest.param(srun(8, 2, 6, 2), 1, {"devices": 4, "num_nodes": 2}, [0], 8, id="GPUs bound to tasks"),
        pytest.param(srun(5, 2, 4, 1), 4, {}, [1], 5, id="uneven nodes"),
        pytest.param(srun(2, 1, 1, 1), 4, {"devices": [3, 2]}, [2], 2, id="chosen GPUs"),
        pytest.param(srun(2, 2, 1, 0), 4, {}, [0, 1, 2, 3], 2, id="a task per node"),
        pytest.param({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, 2, {}, [0, 1], 1, id="a batch script with no srun"),
        pytest.param(srun(4, 1, 3, 3) | {"SLURM_GPUS_PER_TASK": "a100:2"}, 2, {}, [0, 1], 4, id="two GPUs per task"),
        pytest.param(MEETING | {"RANK": 2, "WORLD_SIZE": 3}, 2, {}, [0, 1], 3, id="pods"),
        pytest.param(MEETING | {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1}, 2, {}, [1], 2, id="ranks by hand"),
        pytest.param(OPEN_MPI, 2, {}, [1], 4, id="mpirun"),
        pytest.param(srun(2, 2, 1, 0) | OPEN_MPI, 2, {}, [1], 4, id="Open MPI within SLURM"),
        pytest.param(srun(2, 2, 1, 0) | MPICH, 2, {}, [1], 4, id="MPICH within SLURM"),
        pytest.param(srun(2, 2, 1, 0) | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": 1}, 2, {}, [0, 1], 1, id="mpirun -n 1"),
        pytest.param(MEETING | {"NODE_RANK": 1}, 2, {"num_nodes": 3}, [0, 1], 3, id="nodes by hand"),
        pytest.param(
            srun(2, 2, 1, 0) | MEETING | {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4},
            *(4, {}, [0, 1, 2, 3], 2),
            id="torchrun under srun",
        ),
    ],
)
def test_the_devices_follow_the_cluster(machine, variables, gpus, trainer, devices, nodes):
    assert machine([A100] * gpus, variables, **trainer) == Hardware("cuda", devices, nodes, "ddp")


def test_tasks_meet_on_the_first_node_of_their_step(machine):
    machine([], srun(4, 2, 3, 1))
    task = find_cluster_task()
    assert (task.rank, task.count, task.address, task.port) == (3, 4, "gpu03", 15007)


def test_steps_of_one_job_meet_at_ports_of_their_own(machine):
    machine([], srun(4, 2, 3, 1) | {"SLURM_STEP_ID": 2})
    assert find_cluster_task().port == 15009


@pytest.mark.parametrize(("has_terminal", "nodes"), [(True, 1), (False, 2)], ids=["the shell", "a task of its srun"])
def test_an_interactive_shell_is_alone_but_the_tasks_that_it_starts_are_not(machine, monkeypatch, has_terminal, nodes):
    monkeypatch.setattr("lightning_finetune.run.machine.cluster._has_terminal", lambda: has_terminal)
    assert machine([], srun(2, 1, 0, 0) | {"SLURM_PTY_PORT": 1}).nodes == nodes


@pytest.mark.parametrize(
    ("variables", "trainer", "message"),
    [
        (srun(4, 1, 3, 3), {}, "more tasks on this machine than it has GPUs"),
        (srun(2, 1, 0, 0), {"devices": 3}, "srun started 2 tasks, but"),
        (srun(2, 2, 0, 0), {"num_nodes": 3}, "srun started 2 tasks, one per node, but"),
        ({"RANK": 0, "WORLD_SIZE": 2}, {}, "needs the environment variables MASTER_ADDR, MASTER_PORT"),
        (MEETING | {"RANK": 2, "WORLD_SIZE": 2}, {}, "it must be from 0 to 1"),
        (MEETING | {"NODE_RANK": 2}, {"num_nodes": 2}, "NODE_RANK=2, but with trainer.num_nodes=2"),
        (MEETING | {"RANK": "pod-0", "WORLD_SIZE": 2}, {}, "RANK is 'pod-0'"),
    ],
)
def test_a_cluster_that_does_not_fit_is_named(machine, variables, trainer, message):
    with pytest.raises(ConfigError, match=message):
        machine([A100] * 2, variables, **trainer)


@pytest.mark.parametrize(("gpu", "build"), [(V100, "cu126"), ((12, 0), "cu130")])
def test_a_gpu_that_torch_has_no_code_for_gets_the_install_command(machine, gpu, build):
    with pytest.raises(ConfigError, match=f"(?s)no code for GPU 1.*pip install .*{build}"):
        machine([A100, gpu])
    assert machine([A100, gpu], devices=[0]).accelerator == "cuda"


@pytest.mark.parametrize(
    ("gpu", "built"), [((8, 9), "sm_86"), ((9, 0), "sm_90a"), ((12, 0), "compute_90"), (V100, "gfx942")]
)
def test_other_gpus_run_the_code_that_there_is(machine, gpu, built):
    assert machine([gpu], built=[built]).accelerator == "cuda"


@pytest.mark.parametrize(("warns", "counted"), [(True, 0), (False, 1)])
def test_a_driver_that_is_too_old_stops_a_run_unless_it_asks_for_the_cpu(machine, monkeypatch, warns, counted):
    def is_available():
        if warns:
            warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    machine([A100] * counted)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(ConfigError, match=r"(?s)driver is too old.*pip install .*cu126"):
        choose_hardware(asking_for("auto"))
    assert choose_hardware(asking_for("cpu")).accelerator == "cpu"


def test_a_torch_for_the_cpu_beside_a_gpu_is_pointed_out(machine, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda program: program)
    assert machine([]).accelerator != "cuda" and "pip install" in capsys.readouterr().err


@pytest.mark.parametrize(("devices", "precision"), [([0], "16-mixed"), ([1], "bf16-mixed"), ([1, 0], "16-mixed")])
def test_the_precision_is_that_of_the_chosen_gpus(machine, devices, precision):
    hardware = machine([T4, A100], devices=devices)
    assert choose_precision("auto", hardware, nn.Linear(2, 2)) == precision
    require_precision(precision, hardware)


def test_an_older_gpu_gets_neither_bf16_nor_flash_attention(machine):
    with pytest.raises(ConfigError, match="precision=bf16 cannot run"):
        require_precision("bf16-mixed", machine([A100, T4], devices=[1]))
    offered = [attend_flash in kernels_for(torch.device("cuda", index), torch.float16) for index in (0, 1)]
    assert offered == [True, False]


@pytest.mark.parametrize("prepare", [lambda model: model, access.script])
def test_a_recurrent_model_gets_fp32_on_a_gpu(machine, prepare):
    assert choose_precision("auto", machine([A100]), nn.ModuleList([prepare(nn.GRU(2, 2))])) == "32-true"


@pytest.mark.parametrize(
    ("layers", "gains"),
    [
        pytest.param([nn.Linear(640, 128), nn.Linear(128, 64)], False, id="a table's network"),
        pytest.param([nn.Linear(128, 512)] + [nn.Linear(512, 128) for _ in range(3)], True, id="a small encoder"),
        pytest.param([nn.Conv2d(256, 256, 3)], True, id="ResNet"),
        pytest.param([nn.Conv2d(960, 960, 5, groups=960), nn.Conv2d(960, 320, 1)], False, id="MobileNet"),
        pytest.param([nn.LazyConv2d(256, 3), nn.LazyLinear(2)], False, id="of unknown size"),
    ],
)
@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_takes_bf16_only_where_that_is_faster(layers, gains, has_bf16, monkeypatch):
    monkeypatch.setattr("lightning_finetune.run.machine.devices.bf16_is_faster_on_cpu", lambda: has_bf16)
    chosen = choose_precision("auto", Hardware("cpu", [0], 1, "auto"), nn.ModuleList(layers))
    assert chosen == ("bf16-mixed" if gains and has_bf16 else "32-true")
