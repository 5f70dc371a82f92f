"""Padding that the loss counts like real tokens."""

from functools import partial

from torch import Tensor

from lightning_finetune.audit.checks.check import are_plain
from lightning_finetune.audit.checks.tokens import TokenLossCheck, Tokens, ignored_label
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import Site

_LEAST_POSITIONS = 3


class PaddingInLoss(TokenLossCheck):
    name = "padding-in-loss"
    is_proof = False

    _found: tuple[str, Site] | None = None

    def labels_of(self, call: Call) -> Tensor | None:
        """A loss may also pick each label's logarithm by hand, as the label smoothing of transformers does."""
        scores, index = call.argument(0, "input"), call.argument(2, "index")
        if call.name != "gather" or not are_plain(scores, index) or index.shape[-1:] != (1,):
            return super().labels_of(call)
        node = scores.grad_fn
        if node is not None and node.name().startswith("NegBackward"):
            node = node.next_functions[0][0]
        return index if node is not None and node.name().startswith("LogSoftmaxBackward") else None

    def judge(self, call: Call, loss: Tensor, tokens: Tokens, labels: Tensor, counts: Tensor) -> None:
        if tokens.padding is None:
            return
        # Where the next position is padding too, the label is that of padding whether it is shifted or not.
        inside = (tokens.padding[:, :-1] & tokens.padding[:, 1:])[:, : labels.shape[1]]
        found, weights = labels[:, : inside.shape[1]][inside], call.kwargs.get("weight")
        if len(found) < _LEAST_POSITIONS or len(found.unique()) > 1 or (label := int(found[0])) == ignored_label(call):
            return
        if weights is not None and weights[label] == 0:
            return
        site = call.site()
        message = (
            f"`{call.name}`{site.at} counts the padding, which has the label {label}, so the model is trained to "
            f"predict it and the loss looks better than it is.\nSet those labels to {ignored_label(call)}, as in "
            f"labels[attention_mask == 0] = {ignored_label(call)}."
        )
        if loss.dim():
            loss.register_hook(partial(self._see_whether_masked, tokens, inside, message, site))
        else:
            self.suspect(loss, message, site)

    def _see_whether_masked(self, tokens: Tokens, inside: Tensor, message: str, site: Site, slopes: Tensor) -> None:
        """A loss for each token may be masked afterwards, and then has no gradient there."""
        in_rows = None if slopes is None else tokens.in_rows(slopes.to(inside.device))
        if in_rows is not None and in_rows[:, : inside.shape[1]][inside].all():
            self._found = message, site

    def after_backward(self) -> None:
        if self._found:
            self.warn(*self._found)
