"""The layers of docs/architecture.md, read from the import statements of the source."""

import ast
import graphlib
import re
from collections import Counter
from functools import cache
from pathlib import Path

from lightning_finetune.data.kinds import KINDS
from lightning_finetune.tasks.base import tasks_by_name

PACKAGE = Path(__file__).parents[1] / "lightning_finetune"
LAYERS = [
    "commands",
    "run",
    "prediction",
    "report",
    "models",
    "data",
    "tasks",
    "reading",
    "model_folder",
    "module",
    "callbacks",
    "audit",
    "export",
    "unpadding",
    "transfers",
    "torchscript",
    "autograd",
    "introspect",
]
ROOMS_OF_EXPORT = [
    "training",
    "exporter",
    "search",
    "verify",
    "routes",
    "probes",
    "model",
    "failures",
    "tracing",
    "isolation",
]
FILE_OF_MODULE = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


@cache
def nodes_of(module):
    return list(ast.walk(ast.parse(FILE_OF_MODULE[module].read_text(encoding="utf-8"))))


def imports_of(module):
    """The package's modules that `module` imports, within its functions too."""
    for node in nodes_of(module):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE.name):
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix(f"{PACKAGE.name}.")
                yield name if name in FILE_OF_MODULE else name.rpartition(".")[0]


def depth_of(module):
    top = module.partition(".")[0]
    return LAYERS.index(top) if top in LAYERS else len(LAYERS)


def test_imports_point_down():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)
    edges = [(module, other) for module in FILE_OF_MODULE for other in imports_of(module)]
    assert [(module, other) for module, other in edges if depth_of(other) < depth_of(module)] == []


def test_no_folder_has_over_20_files():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}


def test_the_manual_shows_every_folder_and_names_only_files_that_exist():
    page = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8")
    assert [path for path in PACKAGE.glob("*/__init__.py") if f"\n{path.parent.name}/ " not in page] == []
    files = [path.as_posix() for top in (PACKAGE, PACKAGE.parent / "tests") for path in top.rglob("*.py")]
    named = set(re.findall(r"`([a-z_/]+\.py)`", page))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_rooms_of_export_import_downwards():
    depths = {each: ROOMS_OF_EXPORT.index(each.split(".")[1]) for each in FILE_OF_MODULE if each.startswith("export.")}
    edges = [(module, other) for module in depths for other in imports_of(module) if other in depths]
    assert [(module, other) for module, other in edges if depths[other] < depths[module]] == []
    assert list(imports_of("export.routes.runtime")) == []  # It is the program of the verifier's process.


def test_there_is_no_circle():
    graph = {module: set(imports_of(module)) for module in FILE_OF_MODULE}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILE_OF_MODULE)


@cache
def words_in(module):
    """The names and strings of the code, but for the migrations of what a release with one task stored."""
    nodes, skipped = nodes_of(module), set()
    for node in nodes[0].body:
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")
        if re.search("first_release|format_1|old_run", name.lower()):
            skipped.update(ast.walk(node))
    values = (
        getattr(node, key, None) for node in nodes if node not in skipped for key in ("name", "id", "attr", "value")
    )
    return {value for value in values if isinstance(value, str)}


def test_nothing_outside_of_tasks_asks_which_task_it_has():
    tasks = [task for task in tasks_by_name().values() if task.__module__.startswith(PACKAGE.name)]
    names = {name for task in tasks for name in (task.name, task.__name__)}
    asking = [module for module in FILE_OF_MODULE if not module.startswith("tasks") and names & words_in(module)]
    assert asking == ["data.text.labelled_text"], "only `read_labelled_text` promises one task"


def test_only_its_models_and_formats_know_a_kind_of_input():
    """Nor need anything else change when a kind is added."""
    for kind in KINDS:
        own = f"data.{kind.name}"
        users = {module for module in FILE_OF_MODULE for other in imports_of(module) if other.startswith(own)}
        # The last two load a folder for transformers.
        allowed = (own, "data.kinds", "models.", "run.formats.huggingface", "prediction.runtime")
        assert {module for module in users if not module.startswith(allowed)} <= {"data"}


def test_a_job_is_launched_without_hydra():
    """A GPU machine may lack it. Only run/instantiate.py turns to it, for targets that are not built in."""
    reached, pending = set(), ["commands.launch", "commands.device_process"]
    while pending:
        if (module := pending.pop()) not in reached:
            reached.add(module)
            pending += imports_of(module)
    assert "run.loggers" in reached
    top_level = re.compile(r"^(from|import) (hydra|omegaconf)", re.MULTILINE)
    assert [module for module in reached if top_level.search(FILE_OF_MODULE[module].read_text(encoding="utf-8"))] == []
