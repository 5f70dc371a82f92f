"""The `forward` of an unpadded encoder: packed where that is known to be right, else the stock one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.unpadding.attention import Kernel, kernels_for, register_attention
from lightning_finetune.unpadding.first_token import can_end_on_first_token
from lightning_finetune.unpadding.hardware import computing_dtype
from lightning_finetune.unpadding.heads import nearest_head, note_padding, refuse_gradient_at_padding, warn_of_delay
from lightning_finetune.unpadding.override import Override, is_transforming
from lightning_finetune.unpadding.packed_call import CannotPack, call_packed, expect_other_sizes, plan_packing
from lightning_finetune.unpadding.packing import with_first_positions
from lightning_finetune.unpadding.self_check import find_fault


class PackedEncoder(Override):
    stored = (*Override.stored, "trusted")
    # On an accelerator each is a wait in the backward pass. A loss that reads the padding does so from the start.
    _gradient_checks_left = 2

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.trusted: dict[str, Kernel | None] = {}
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        # A pickle may be loaded beside another GPU.
        trusted = {key: kernel for key, kernel in self.trusted.items() if key == "cpu"}
        return super().__getstate__() | {"trusted": trusted}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.by_name(args, kwargs)
        tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
        if not isinstance(tokens, Tensor) or tokens.is_meta:
            return self.stock(*args, **kwargs)
        if is_transforming():
            self._warn_once("computes on padding under torch.func and forward-mode differentiation")
            return self.stock(*args, **kwargs)
        # Before the mask is looked at, so that all ranks of a sharded model check themselves in the same call.
        kernel = self.kernel_on(tokens.device)
        if kernel is None:
            return self.stock(*args, **kwargs)
        head = nearest_head()
        try:
            packing = plan_packing(self.module, inputs, tokens, head.labels)
        except CannotPack as reason:
            self._warn_once(f"computes on padding in some calls, because {reason}")
            return self.stock(*args, **kwargs)
        if self.compiled is not None:
            expect_other_sizes(inputs, packing)
        first_only = head.reads_first_token and packing.is_right_padded and can_end_on_first_token(self.module)
        output = (self.compiled or call_packed)(self.module, inputs, packing, kernel, first_only)
        if packing.leaves_out_any:
            self._guard_padding(output[0], with_first_positions(packing.real))
        return output

    def _guard_padding(self, hidden: Tensor, computed: Tensor) -> None:
        note_padding(hidden, computed)
        if hidden.requires_grad and (hidden.is_cpu or self._gradient_checks_left > 0):
            self._gradient_checks_left -= not hidden.is_cpu
            hidden.register_hook(partial(refuse_gradient_at_padding, type(self.module).__name__, computed))

    def kernel_on(self, device: torch.device) -> Kernel | None:
        """The fastest kernel that agrees with the stock model there. Each device and dtype is checked once."""
        register_attention()
        dtype = computing_dtype(device, self.module.dtype)
        # On a CPU the same code serves every dtype.
        setting = "cpu" if device.type == "cpu" else f"{device} in {dtype}"
        if setting not in self.trusted:
            chosen = fault = None
            for kernel in kernels_for(device, dtype):
                if (found := find_fault(self.module, kernel, device, dtype)) is None:
                    chosen = kernel
                    break
                fault = found
            self.trusted[setting] = chosen
            if fault is not None:
                outcome = "computes on padding" if chosen is None else "does without flash attention"
                self._warn_once(f"{outcome} on {setting}, because it failed its self-check: {fault}")
        return self.trusted[setting]

    def _warn_once(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warn_of_delay(self.module, what)
