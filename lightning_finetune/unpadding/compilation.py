"""A model's training calls through torch.compile, for as long as that gives what the eager call gives."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.autograd.snapshots import leaving_no_trace
from lightning_finetune.autograd.watching import WholeCall
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.unpadding.hardware import computing_dtype
from lightning_finetune.unpadding.self_check import Mismatch, require_close

# A CUDA graph is warmed up, then recorded, then replayed.
_CALLS_UNTIL_REPLAY = 3


class CheckedCompilation:
    """Stands for `function`, which computes with the parameters of `module`."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, *, whole_graph: bool, replay: bool) -> None:
        self._eager, self._module, self._whole_graph, self._replay = function, module, whole_graph, replay
        self._checked: set[tuple[Any, ...]] = set()
        self._has_failed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weights = list(self._module.parameters())
        trainable = [weight for weight in weights if weight.requires_grad]
        if self._has_failed or not (trainable and torch.is_grad_enabled()):
            return self._eager(*args, **kwargs)
        # Each of these gets code of its own.
        variant = *(weight.requires_grad for weight in weights), *(part.training for part in self._module.modules())
        try:
            # The callbacks watch some steps through a function mode, which must not be compiled along.
            if variant in self._checked:
                return WholeCall(self._module, self._compiled)(*args, **kwargs)
            WholeCall(nn.Module(), lambda: self._compare(args, kwargs, trainable))()
            self._checked.add(variant)
        except Exception as error:  # The compiler, and the C++ or Triton compiler under it, fail in many ways.
            self._has_failed = True
            cause = str(error).strip().partition("\n")[0]
            warn_of_eager_training(cause if isinstance(error, Mismatch) else f"of {type(error).__name__}: {cause}")
        # Also in the step of the check, so that the callbacks see each operation once and can name a fault's line.
        return self._eager(*args, **kwargs)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        # The first is all that mode="reduce-overhead" sets. With the second, dropout draws the eager call's masks.
        options: dict[str, Any] = {"triton.cudagraphs": self._replay, "fallback_random": True}
        return torch.compile(self._eager, fullgraph=self._whole_graph, options=options)

    def _compare(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[nn.Parameter]) -> None:
        def output_and_gradients(function: Callable[..., Any]) -> tuple[Tensor, Tensor]:
            with leaving_no_trace(self._module):
                result = function(*args, **kwargs)
                output = result if isinstance(result, Tensor) else result[0]
                direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
                # This sets no `.grad`, and so sets off no hook of DDP.
                gradients = torch.autograd.grad(
                    output, weights, (direction / direction.norm()).to(output), materialize_grads=True
                )
                return output.detach().clone(), torch.cat([each.to_dense().flatten() for each in gradients])

        expected = output_and_gradients(self._eager)
        for _ in range(_CALLS_UNTIL_REPLAY if self._replay else 1):
            actual = output_and_gradients(self._compiled)
        dtype = computing_dtype(weights[0].device, weights[0].dtype)
        require_close(actual[0], expected[0], dtype, "its output differs from the eager step's")
        require_close(actual[1], expected[1], dtype, "its gradients differ from the eager step's")


def warn_of_eager_training(reason: str) -> None:
    message = f"compile=true: training goes on without torch.compile, because {reason.rstrip('.: ')}."
    warnings.warn(message, FineTuneWarning, stacklevel=3)
