"""Labels that are shifted twice, so that a language model learns the token after the next."""

from torch import Tensor

from lightning_finetune.audit.checks.tokens import TokenLossCheck, Tokens, shift_of
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import frames, project_lines

_LEAST_LABELS = 8


class ShiftedTwice(TokenLossCheck):
    name = "shifted-twice"

    _learns_the_next = False

    def judge(self, call: Call, loss: Tensor, tokens: Tokens, labels: Tensor, counts: Tensor) -> None:
        shift = shift_of(tokens, labels, counts)
        self._learns_the_next |= shift == 1
        if shift != 2 or counts[:, : tokens.ids.shape[1] - 2].sum() < _LEAST_LABELS:
            return
        # A loss of the user's own may train a head that looks further ahead. That of a model never does.
        is_in_a_model = any(line.package == "transformers" for line in project_lines(frames())[:1])
        site = call.site()
        self.suspect(
            loss,
            f"`{call.name}`{site.at} asks each position for the token after the next: the labels are shifted twice.\n"
            "Shift them once. A model of transformers does that itself, so pass it labels=input_ids.",
            site,
            is_proof=is_in_a_model,
        )

    def before_backward(self, loss: Tensor) -> None:
        if not self._learns_the_next:  # else it predicts several tokens at once
            super().before_backward(loss)
