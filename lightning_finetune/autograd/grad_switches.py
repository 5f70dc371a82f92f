"""Finding the line that switched gradients off, which may be far from the first line that ran without them."""

import ast
from itertools import takewhile

from lightning_finetune.introspect.sites import FRAMEWORKS, Line, definition, frames, module_of, project_lines, words_in


def running_switch() -> Line | None:
    """The line that is calling `no_grad` or `set_grad_enabled` now. None for a decorator, whose function runs later."""
    inside = takewhile(lambda place: module_of(place[0]).partition(".")[0] in FRAMEWORKS, frames())
    if any(module_of(frame) == "torch.utils._contextlib" for frame, _ in inside):
        return None
    return next(iter(project_lines(frames())), None)


def enclosing_switch(stack: list[Line], word: str) -> Line | None:
    """The innermost `with` statement or decorator that names `word` and holds one of the lines."""
    for line in stack:
        if function := definition(line.code):
            blocks = [node for node in ast.walk(function) if isinstance(node, ast.With) and _holds(node, line)]
            switches = [item.context_expr for block in reversed(blocks) for item in block.items]
            for switch in switches + getattr(function, "decorator_list", []):
                if word in words_in(switch):
                    return Line(line.file, switch.lineno)
    return None


def _holds(block: ast.With, line: Line) -> bool:
    return block.lineno <= line.number <= (block.end_lineno or block.lineno)
