"""Saves an archive without what its code never reads: a key, the rows that a model remembers, the paths of a machine.

torch saves every attribute of a scripted module, and has no call that removes one. But its loader takes only those
that the code declares. So the declarations are removed from the code, and the next save goes without their values.
"""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.torchscript import access

# Saving by way of memory takes three times the file's size. An archive is its tensors, and less than this of code.
_SMALL_BYTES = 2**25
_BLOCK = bytes(2**20)
# What training an archive reads, and what every module has.
_ALWAYS_KEPT = {"training", "num_batches_tracked", "_flat_weights_names", "_is_full_backward_hook"}
# The runtime calls these by itself.
_CALLED_UNNAMED = {"__init__", "__getstate__", "__setstate__", "__enter__", "__exit__", "__lt__", "__hash__"}
_TORCHS_OWN = "__torch__.torch."
_CONTAINERS = "__torch__.torch.nn.modules.container."
_CLASS = re.compile(r"class (\w+)(\(Module\))?:\n")
_DECLARATION = re.compile(r'  (?:(\w+) :|__annotations__\["(.+?)"\] =) (.*)')
_METHOD = re.compile(r"  def (\w+)\(")
_READ = re.compile(r'(?<![\w.])(\w+)\)?\.(\w+)\b(?! = )|\)\.(\w+)|getattr\((\w*)[^"\n]*"(.+?)"\)')
_NAMESPACES = ("torch", "ops", "__torch__", "CONSTANTS")


def save_archive(module: Any, path: Path, model: nn.Module) -> None:
    """Save a TorchScript module that was captured from `model`, with only what its code reads."""
    attributes = (tensor for part in model.modules() for tensor in tensors_in(vars(part)))
    tensors = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers(), attributes)}
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, "whole.pt")
        _save_module(module, whole, size)
        holds_unread_values = _copy_pruned(whole, path)
    if holds_unread_values:
        _save_module(access.load(path), path, size)


def _save_module(module: Any, path: Path, size: int) -> None:
    """So that a full disk is an OSError. Left to itself, torch's writer aborts the process."""
    with path.open("wb") as file:
        if size < _SMALL_BYTES:
            access.save(module, file)
            return
        for _ in range((size + _SMALL_BYTES) // len(_BLOCK)):  # Shows that there is room.
            file.write(_BLOCK)
    access.save(module, path)


def _copy_pruned(source: Path, target: Path) -> bool:
    """Copy an archive without its debug records. If this returns True, the copy must be loaded and saved again."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        # torch puts everything into one top folder of any name.
        members = {each.filename.partition("/")[2]: each for each in old.infolist()}
        code = {name: old.read(each).decode() for name, each in members.items() if re.fullmatch(r"code/.*\.py", name)}
        pruned = _pruned(code)
        for name, member in members.items():
            entry = zipfile.ZipInfo(f"archive/{name}")
            entry.compress_type, entry.file_size = member.compress_type, member.file_size
            if name in pruned:
                new.writestr(entry, pruned[name])
            elif not name.endswith((".debug_pkl", "traced_inputs.pkl")):
                with old.open(member) as reading, new.open(entry, "w") as writing:
                    shutil.copyfileobj(reading, writing)
    return pruned != code


class _Class(NamedTuple):
    name: str
    header: str
    is_module: bool
    members: list[str]

    def declarations(self) -> dict[str, str]:
        """The type of each attribute."""
        return {each[1] or each[2]: each[3] for each in map(_DECLARATION.match, self.members) if each}


def _pruned(code: Mapping[str, str]) -> dict[str, str]:
    blocks = {file: re.split(r"(?m)^(?=\S)", text) for file, text in code.items()}
    of_others = {name for text in code.values() for owner, name in _reads(text) if owner != "self"}
    classes = {
        (file, at): each
        for file in blocks
        for at, block in enumerate(blocks[file])
        if (each := _class_in(block, file, of_others))
    }
    read = {each.name: _attributes_read(each) | of_others for each in classes.values()}
    running = _running({each.name: each for each in classes.values()}, read)
    modules = {each.name for each in classes.values() if each.is_module}
    for (file, at), each in classes.items():
        runs = each.name in running
        # A submodule stays for its parameters, even if it never runs.
        kept = _ALWAYS_KEPT | _parameters(each) | (read[each.name] if runs else of_others)
        unread = {
            name
            for name, kind in each.declarations().items()
            if name not in kept and kind not in modules and not (each.name.startswith(_TORCHS_OWN) and "Final[" in kind)
        }
        members = (member for member in each.members if runs or not re.match(r"  (def |__forward_\w+ =)", member))
        blocks[file][at] = each.header + "".join(_without(unread, member) for member in members)
    return {file: "".join(parts) for file, parts in blocks.items()}


def _reads(code: str) -> Iterator[tuple[str, str]]:
    """The variable and the name of each attribute that is read, and of each method that is called."""
    for owner, name, of_result, asked, quoted in _READ.findall(code):
        if owner not in _NAMESPACES:
            yield owner or asked, name or of_result or quoted


def _class_in(block: str, file: str, of_others: set[str]) -> _Class | None:
    """Without the methods that were compiled unasked: the properties of a module, and all of any other class."""
    if not (header := _CLASS.match(block)):
        return None
    called = _CALLED_UNNAMED | of_others | {name for _, name in _reads(block)}

    def is_needed(member: str) -> bool:
        method = _METHOD.match(member)
        return not method or method[1] in called or bool(header[2] and not re.fullmatch(r"__\w+_[gs]etter", method[1]))

    name = ".".join([*file.removesuffix(".py").split("/")[1:], header[1]])
    members = re.split(r"(?m)^(?=  \S)", block[header.end() :])
    return _Class(name, header[0], bool(header[2]), list(filter(is_needed, members)))


def _attributes_read(each: _Class) -> set[str]:
    methods = (_without_reads_of(member, _only_appended_to(member)) for member in each.members)
    return {name for method in methods for _, name in _reads(method)}


def _only_appended_to(method: str) -> set[str]:
    """The variables that hold a list of the module's, as a record of its calls."""
    variables = re.findall(r"(\w+) = self\.\w+\n", method) if "torch.append(" in method else []
    return {
        variable
        for variable in variables
        if len(re.findall(rf"(?<![\w.]){variable}\b", method)) == 1 + method.count(f"torch.append({variable}, ")
    }


def _without_reads_of(method: str, variables: Iterable[str], attributes: str = r"\w+") -> str:
    for variable in variables:
        method, count = re.subn(rf"\b{variable} = self\.({attributes})\n", "pass\n", method)
        if count:
            method = re.sub(rf"torch\.append\({variable}, ", "(", method)
    return method


def _running(classes: Mapping[str, _Class], read: Mapping[str, set[str]]) -> set[str]:
    """The classes whose methods can be called: the root's, and those of the submodules that it leads to."""
    held = {kind for each in classes.values() for kind in each.declarations().values()}
    pending = [
        name
        for name, each in classes.items()
        if name not in held or not each.is_module or any("def __setstate__" in member for member in each.members)
    ]
    running = set()
    while pending:
        if (name := pending.pop()) in classes and name not in running:
            running.add(name)
            # A container may be indexed by a value.
            parts = classes[name].declarations().items()
            pending += [kind for part, kind in parts if part in read[name] or name.startswith(_CONTAINERS)]
    return running


def _parameters(each: _Class) -> set[str]:
    lists = (member for member in each.members if member.startswith("  __parameters__"))
    return set(re.findall(r'"(.+?)"', "".join(lists)))


def _without(attributes: set[str], member: str) -> str:
    """One member of a class, with no word of these attributes. What was assigned to one is still computed."""
    if not attributes:
        return member
    if declared := _DECLARATION.match(member):
        return "" if (declared[1] or declared[2]) in attributes else member
    names = "|".join(map(re.escape, attributes))
    if member.startswith("  __buffers__"):
        return re.sub(rf'"({names})", ', "", member)
    return re.sub(rf"(?m)^( +)self\.({names}) = ", r"\1", _without_reads_of(member, _only_appended_to(member), names))
