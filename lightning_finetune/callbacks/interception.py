"""Running code around a method of one Trainer's strategy or precision plugin, for the time of one run.

A callback's hooks cannot replace a batch or hold a context open around a step. The user's module is left alone.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_finetune.callbacks.packages import EitherCallback


class _Interception:
    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self.inner = getattr(owner, name)
        self.shadowed = vars(owner).get(name)
        self.around: Callable[..., Any] | None = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner, *args, **kwargs) if self.around else self.inner(*args, **kwargs)


class InterceptingCallback(EitherCallback):
    """A callback whose interceptions end with the run, also with one that fails."""

    _interceptions: list[tuple[object, str, _Interception]]

    def __init__(self) -> None:
        vars(self).update(self._state_between_runs())

    def __getstate__(self) -> dict[str, Any]:
        """Some packages keep their callbacks among the hyperparameters, and so copy or pickle them during a run."""
        return vars(self) | self._state_between_runs()

    def _state_between_runs(self) -> dict[str, Any]:
        """The attributes that refer to a running Trainer, with the values that they have outside of a run."""
        return {"_interceptions": []}

    def _intercept(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Turn `owner.name(*args)` into `around(the method, *args)`."""
        interception = _Interception(owner, name, around)
        setattr(owner, name, interception)
        self._interceptions.append((owner, name, interception))

    def _intercept_while_listed(self, trainer: Trainer, owner: object, name: str, around: Callable[..., Any]) -> None:
        """`_intercept`, but not while Lightning's Tuner has taken all callbacks off the Trainer to try something."""

        def maybe_around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_listed = any(callback is self for callback in trainer.callbacks)  # type: ignore[attr-defined]
            return around(method, *args, **kwargs) if is_listed else method(*args, **kwargs)

        self._intercept(owner, name, maybe_around)

    def _release(self) -> None:
        while self._interceptions:
            owner, name, interception = self._interceptions.pop()
            interception.around = None
            # Callbacks end in the order in which they began, so the last one out removes the others' too.
            while isinstance(top := vars(owner).get(name), _Interception) and top.around is None:
                if top.shadowed is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, top.shadowed)
        vars(self).update(self._state_between_runs())

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()
