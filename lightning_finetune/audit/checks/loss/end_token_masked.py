"""An end token that is never a label, because it is masked together with the padding that shares its id."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.audit.checks.row_log import tensors_by_path
from lightning_finetune.audit.checks.tokens import TokenLossCheck, Tokens, shift_of
from lightning_finetune.autograd.watching import Call


class EndTokenMasked(TokenLossCheck):
    name = "end-token-masked"
    is_proof = False

    _is_learned = False
    _last_tokens: frozenset[int] = frozenset()
    _batch: Any = None
    _closed_batches = 0.0  # in which the end token follows each text. One may be so by chance

    def before_batch(self, batch: Any, stage: str) -> None:
        self._batch = batch if stage == "training" else None

    def judge(self, call: Call, loss: Tensor, tokens: Tokens, labels: Tensor, counts: Tensor) -> None:
        if self._is_learned or shift_of(tokens, labels, counts) != 1:
            return
        ends = torch.tensor(sorted(_end_tokens(self.model)), dtype=labels.dtype, device=labels.device)
        self._is_learned = bool(torch.isin(labels, ends).any())
        width = min(labels.shape[1], tokens.ids.shape[1] - 1)
        following = tokens.ids[:, 2 : width + 1]
        is_last = counts[:, : width - 1] & ~counts[:, 1:width] & torch.isin(following, ends)
        self._last_tokens |= set(labels[:, : width - 1][is_last].tolist())
        # Where it only pads the shorter rows, the texts have no end, like those of a stream that is cut into pieces.
        self._closed_batches = self._closed_batches + 1 if is_last.any(1).all() else -math.inf
        is_real = any((is_last & mask[:, 2 : width + 1]).any() for mask in self._masks(tokens.ids, ends))
        # Texts that all close with one and the same token have that for their end, as in a chat template.
        if (
            not self._is_learned
            and len(self._last_tokens) > 1
            and is_last.any()
            and (is_real or self._closed_batches > 1)
        ):
            site = call.site()
            self.suspect(
                loss,
                f"The end token (eos_token_id {int(following[is_last][0])}) is never a label of `{call.name}`{site.at},"
                " so the model does not learn to stop.\nIf it is also the pad token, mask the labels by attention_mask "
                "and not by that id, or give the tokenizer a pad token of its own.",
                site,
            )

    def _masks(self, ids: Tensor, ends: Tensor) -> list[Tensor]:
        """The attention masks in the batch, by any name."""
        alike = (each.to(ids.device) for each in tensors_by_path(self._batch).values() if each.shape == ids.shape)
        return [each == 1 for each in alike if ((each == 1) | ((each == 0) & torch.isin(ids, ends.to(ids)))).all()]


def _end_tokens(model: nn.Module) -> set[int]:
    settings = (getattr(module, name, None) for module in model.modules() for name in ("config", "generation_config"))
    named = (getattr(each, "eos_token_id", None) for each in settings)
    return {end for ends in named for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)}
