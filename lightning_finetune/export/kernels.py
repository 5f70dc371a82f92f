"""Takes transformers' accelerator kernels out of a copy. They do not run on a CPU, and no file can hold them."""

from torch import nn


def use_torch_kernels(module: nn.Module) -> None:
    """Make one module of a copy compute with its stock code. transformers' own calls for this may fetch code."""
    state = vars(module)
    if state.pop("_kernel_repo", None) is not None:
        state.pop("forward", None)
    if state.get("_use_kernels"):  # Else `eval` would swap them in again.
        state.update(_use_kernels=False, _kernels_mode=None)
    attention = getattr(state.get("config"), "_attn_implementation", None)
    if hasattr(type(module), "_supports_sdpa") and _needs_accelerator(attention):
        state["config"]._attn_implementation = "sdpa" if module._supports_sdpa else "eager"


def _needs_accelerator(attention: object) -> bool:
    """Whether this names flash or flex attention, or a kernel from the hub."""
    return isinstance(attention, str) and any(mark in attention for mark in ("flash", "flex_attention", "/"))
