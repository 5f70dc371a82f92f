"""On CUDA, autocast runs cuDNN's RNNs in fp16 even under bf16, where no loss scaler guards them."""

from typing import Any

import torch

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.watching import RNN_FUNCTIONS, Call
from lightning_finetune.introspect.nested import tensors_in


class RnnInFp16(Check):
    name = "rnn-in-fp16"

    def after_call(self, call: Call, result: Any) -> None:
        if call.name not in RNN_FUNCTIONS:
            return
        output = tensors_in(result)[0]
        device = output.device.type
        if output.dtype != torch.float16 or not output.requires_grad or not torch.is_autocast_enabled(device):
            return
        if torch.get_autocast_dtype(device) == torch.bfloat16:
            site = call.site()
            with_scaler = 'Trainer(precision="16-mixed")' if self.loop.is_lightning else "fp16 with a GradScaler"
            self.warn(
                f"{site.part}{site.at} ran in fp16, as cuDNN's RNNs do even under bf16-mixed. No loss scaler guards "
                f"it there, so small gradients become 0.\nUse {with_scaler}, or call the RNN on "
                f'x.float() inside torch.autocast("{device}", enabled=False).',
                site,
            )
