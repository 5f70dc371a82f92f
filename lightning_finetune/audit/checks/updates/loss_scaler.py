"""Finding the loss scaler of a loop, which nobody hands to us."""

from torch.amp import GradScaler

from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import frames


def unscaling_scaler(call: Call) -> GradScaler | None:
    """The scaler, if this is the call in which it unscales gradients or looks for an overflow."""
    if call.name != "_amp_foreach_non_finite_check_and_unscale_":
        return None
    owners = (frame.f_locals.get("self") for frame, _ in frames())
    return next((owner for owner in owners if isinstance(owner, GradScaler)), None)
