"""From the weights that a script trains to the models that hold them, and to what the script calls those."""

import inspect
import traceback
from collections.abc import Iterable, Iterator
from itertools import count

from torch import Tensor, nn

from lightning_finetune.audit.living import living
from lightning_finetune.introspect.sites import Line

# They only pass calls on, and the script may well call what they wrap.
_WRAPPERS = frozenset({"DataParallel", "DistributedDataParallel", "OptimizedModule", "_FabricModule"})


class ModelFinder:
    """A teacher or a frozen helper that stands apart is never found, so nobody asks why it does not learn."""

    def __init__(self) -> None:
        self._models: dict[str, nn.Module] = {}
        self._asked: dict[int, Tensor] = {}

    def new_models(self, weights: Iterable[Tensor], *, with_bare: bool) -> Iterator[tuple[str, nn.Module]]:
        """The outermost modules that hold them. `with_bare` makes a model of the weights that are in none."""
        wanted = {id(weight): weight for weight in weights if id(weight) not in self._asked}
        self._asked |= wanted
        for model in self._models.values():
            wanted = _without(wanted, model)
        outermost = _outermost_modules() if wanted else []
        # Models may share parts. The one that is trained has the most of these weights, and the fewest others.
        for model in sorted(outermost, key=lambda each: (len(_without(wanted, each)), len([*each.parameters()]))):
            if len(rest := _without(wanted, model)) < len(wanted):
                wanted = rest
                yield self._named(model, _variable_of(model) or type(model).__name__)
        if wanted and with_bare:
            holder = nn.Module()
            for number, weight in enumerate(wanted.values()):
                # `register_parameter` refuses a plain tensor, which an optimizer takes.
                holder._parameters[_variable_of(weight) or str(number)] = weight  # type: ignore[assignment]
            yield self._named(holder, "script")

    def _named(self, model: nn.Module, wish: str) -> tuple[str, nn.Module]:
        names = (f"{wish}_{number}" if number > 1 else wish for number in count(1))
        name = next(name for name in names if name not in self._models and not hasattr(nn.Module(), name))
        self._models[name] = model
        return name, model


def _without(weights: dict[int, Tensor], model: nn.Module) -> dict[int, Tensor]:
    held = set(map(id, model.parameters()))
    return {key: weight for key, weight in weights.items() if key not in held}


def _outermost_modules() -> list[nn.Module]:
    # A module that is still being built may have no parts yet.
    modules = [each for each in living(nn.Module) if "_modules" in vars(each) and type(each).__name__ not in _WRAPPERS]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def _variable_of(value: object) -> str | None:
    """Its name in the outermost running function of the user that has one for it."""
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    own = (frame for frame in reversed(stack) if Line(frame.f_code.co_filename, 0).is_editable)
    names = (name for frame in own for name, held in list(frame.f_locals.items()) if held is value)
    return next((name for name in names if name.isidentifier() and name != "self"), None)
