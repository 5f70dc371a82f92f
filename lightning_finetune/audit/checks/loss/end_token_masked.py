"""An end token that is never a label, because it is masked together with the padding that shares its id."""

import torch
from torch import Tensor, nn

from lightning_finetune.audit.checks.tokens import TokenLossCheck, Tokens, shift_of
from lightning_finetune.autograd.watching import Call


class EndTokenMasked(TokenLossCheck):
    name = "end-token-masked"
    is_proof = False

    _is_learned = False
    _last_tokens: frozenset[int] = frozenset()

    def judge(self, call: Call, loss: Tensor, tokens: Tokens, labels: Tensor, counts: Tensor) -> None:
        if self._is_learned or shift_of(tokens, labels, counts) != 1:
            return
        ends = torch.tensor(sorted(_end_tokens(self.model)), dtype=labels.dtype, device=labels.device)
        self._is_learned = bool(torch.isin(labels, ends).any())
        width = min(labels.shape[1], tokens.ids.shape[1] - 1)
        following = tokens.ids[:, 2 : width + 1]
        is_last = counts[:, : width - 1] & ~counts[:, 1:width] & torch.isin(following, ends)
        self._last_tokens |= set(labels[:, : width - 1][is_last].tolist())
        # Texts that all close with one and the same token have that for their end, as in a chat template.
        if not self._is_learned and len(self._last_tokens) > 1 and is_last.any():
            site = call.site()
            self.suspect(
                loss,
                f"The end token (eos_token_id {int(following[is_last][0])}) is never a label of `{call.name}`{site.at},"
                " so the model does not learn to stop.\nIf it is also the pad token, mask the labels by attention_mask "
                "and not by that id, or give the tokenizer a pad token of its own.",
                site,
            )


def _end_tokens(model: nn.Module) -> set[int]:
    settings = (getattr(module, name, None) for module in model.modules() for name in ("config", "generation_config"))
    named = (getattr(each, "eos_token_id", None) for each in settings)
    return {end for ends in named for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)}
