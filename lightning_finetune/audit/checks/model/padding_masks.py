"""Attention that sees the padding, because it has no mask or an inverted one, and a mean that forgets the mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.audit.checks.tokens import LOOKUPS_TO_KEEP, padded_tokens_of
from lightning_finetune.audit.data_flow import DataFlow
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import Site, frames, project_lines

_HIDING_SCORE = -99.0
_NO_WEIGHT = 1e-30
_MOST_PAIRS = 2**26  # of positions in a batch, each of which takes a few bytes
_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum"})
_CONVENTIONS = (
    "attention_mask, and attn_mask of scaled_dot_product_attention, are 1 or True on the real tokens. "
    "A key_padding_mask is True on the padding."
)


@dataclass
class _Followed:
    """A batch of padded tokens, and what has been computed from it."""

    padding: Tensor
    flow: DataFlow
    has_scores: bool = False
    """Until its positions have been compared, a softmax is one over as many classes."""

    def sight_in(self, call: Call, result: Any) -> Tensor | None:
        inputs = tensors_in((call.args, call.kwargs))
        self.has_scores |= call.name in _PRODUCTS and sum(map(self.flow.holds, inputs)) > 1
        self.flow.follow("", inputs, tensors_in(result))
        if call.name not in _SIGHTS or not are_plain(*inputs) or (call.name == "softmax" and not self.has_scores):
            return None
        keys = call.argument(0, "input") if call.name == "softmax" else call.argument(1, "key")
        for added in (0, 1) if self.flow.holds(keys) else ():  # a model may put a token for the class in front
            rows, positions = self.padding.shape
            if (sees := _SIGHTS[call.name](call, result, rows, positions + added)) is not None:
                self.padding = torch.nn.functional.pad(self.padding, (added, 0))
                return sees
        return None

    def is_averaged_in(self, call: Call, result: Any) -> bool:
        """Whether it takes a mean over the positions, of states that are not 0 at the padding."""
        self.flow.follow("", tensors_in((call.args, call.kwargs)), tensors_in(result))
        states, axis = call.argument(0, "input"), call.argument(1, "dim")
        if call.name != "mean" or not isinstance(axis, int) or not are_plain(states) or states.dim() != 3:
            return False
        padding = self.padding if axis % 3 == 1 else self.padding.T
        has_one_such_axis = states.shape.count(self.padding.shape[1]) == 1
        if axis % 3 == 2 or states.shape[:2] != padding.shape or not has_one_such_axis:
            return False
        return self.flow.holds(states) and bool(states.detach()[padding.to(states.device)].any())


class _FirstAttention(LossCheck):
    """Looks at the first attention over each batch of padded tokens. Later ones may rightly be masked by other tokens.

    It reads what the attention is given, not what the model is, so a model that makes its own mask is no exception.
    """

    _followed: tuple[_Followed, ...] = ()
    _attended: tuple[_Followed, ...] = ()

    def judge(self, sees: Tensor, padding: Tensor, site: Site) -> None:
        """`sees` is `[rows, queries, keys]`, and `padding` is `[rows, keys]`."""
        raise NotImplementedError

    def after_call(self, call: Call, result: Any) -> None:
        if self.has_reported:
            return
        readings = [tokens.padding for tokens in padded_tokens_of(call) if tokens.padding is not None]
        for padding in readings:
            is_ambiguous = len(readings) > 1 and padding.shape[0] == padding.shape[1]
            if not is_ambiguous and padding.numel() * padding.shape[1] <= _MOST_PAIRS:
                followed = _Followed(padding, DataFlow(call.argument(0, "input")))
                self._followed = (*self._followed, followed)[-LOOKUPS_TO_KEEP:]
        for followed in self._followed:
            if (sees := followed.sight_in(call, result)) is not None:
                self._followed = tuple(other for other in self._followed if other is not followed)
                self._attended = (*self._attended, followed)[-LOOKUPS_TO_KEEP:]
                self.judge(sees.to(followed.padding.device), followed.padding, call.site())

    def after_batch(self) -> None:
        super().after_batch()
        self._followed = self._attended = ()


class PaddingUnmasked(_FirstAttention):
    name = "padding-unmasked"
    is_proof = False

    def after_call(self, call: Call, result: Any) -> None:
        """A library's own mean, as in the side loss of a router, is not for the user to mend."""
        super().after_call(call, result)
        averaged = [each for each in self._attended if not self.has_reported and each.is_averaged_in(call, result)]
        is_own = averaged and any(line.is_editable for line in project_lines(frames())[:1])
        if is_own and not _has_learned_its_padding(self.model):
            site = call.site()
            self.suspect(
                result,
                f"{site.part} takes a mean over the padding too{site.at}, so a row's answer depends on how far it is "
                "padded.\nUse (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).",
                site,
            )

    def judge(self, sees: Tensor, padding: Tensor, site: Site) -> None:
        # A causal model needs no mask for padding at the end, which no real token sees.
        is_seen = sees.any(1).all() and _real_tokens_see(sees, padding, padding).any()
        if is_seen and not _is_inverted(sees, padding) and not _has_learned_its_padding(self.model):
            self.warn(
                f"{site.part} attends to the padding{site.at}, so a row's answer depends on how far it is padded."
                f"\nPass a mask that hides it. {_CONVENTIONS}",
                site,
            )


class MaskInverted(_FirstAttention):
    name = "mask-inverted"

    def judge(self, sees: Tensor, padding: Tensor, site: Site) -> None:
        if _is_inverted(sees, padding):
            self.stop(
                f"The mask of {site.part}{site.at} hides the real tokens, and shows the padding.\nInvert it. "
                + _CONVENTIONS,
                site,
            )


def _real_tokens_see(sees: Tensor, padding: Tensor, keys: Tensor) -> Tensor:
    """For each row, whether a real token sees one of these keys."""
    return (sees & ~padding[:, :, None] & keys[:, None]).flatten(1).any(1)


def _is_inverted(sees: Tensor, padding: Tensor) -> bool:
    """By the last position, which sees all that the mask allows also in a causal model."""
    keeps_them_apart = _real_tokens_see(sees, padding, ~padding) & ~_real_tokens_see(sees, padding, padding)
    return bool(((sees[:, -1] == padding).all(1) & ~keeps_them_apart)[padding.any(1)].all())


def _has_learned_its_padding(model: torch.nn.Module) -> bool:
    """SigLIP is pretrained with no mask, on texts that are all padded to one length."""
    return any(type(module).__name__.startswith("Siglip") for module in model.modules())


def _of_softmax(call: Call, weights: Tensor, rows: int, positions: int) -> Tensor | None:
    if weights.dim() not in (3, 4) or weights.shape[-2:] != (positions, positions) or len(weights) % rows:
        return None
    return weights.detach().reshape(rows, -1, positions, positions).amax(1).float() > _NO_WEIGHT


def _of_fused_attention(call: Call, result: Tensor, rows: int, positions: int) -> Tensor | None:
    query, key, mask = call.argument(0, "query"), call.argument(1, "key"), call.argument(3, "attn_mask")
    if query.dim() not in (3, 4) or (len(key), query.shape[-2], key.shape[-2]) != (rows, positions, positions):
        return None
    sees = torch.ones(rows, positions, positions, dtype=torch.bool, device=key.device)
    if mask is not None:
        shown = mask if mask.dtype == torch.bool else mask > _HIDING_SCORE
        sees = sees & (shown.any(-3) if query.dim() == 4 and shown.dim() > 2 else shown)
    return sees.tril() if call.argument(5, "is_causal") else sees


def _of_multihead_attention(call: Call, result: Any, rows: int, positions: int) -> Tensor | None:
    query, key = call.args[:2]
    if query.dim() != 3 or not query.shape[:2] == key.shape[:2] == (positions, rows):
        return None
    sees = torch.ones(rows, positions, positions, dtype=torch.bool, device=key.device)
    if (mask := call.kwargs.get("key_padding_mask")) is not None:
        sees = sees & _shown_by(mask)[:, None]
    if (mask := call.kwargs.get("attn_mask")) is not None:
        sees = sees & (_shown_by(mask) if mask.dim() == 2 else _shown_by(mask).unflatten(0, (rows, -1)).any(1))
    return sees


def _shown_by(mask: Tensor) -> Tensor:
    return mask > _HIDING_SCORE if mask.is_floating_point() else ~mask


# What each position sees in a call, or None if the call is no attention among that many rows and positions.
_SIGHTS = {
    "softmax": _of_softmax,
    "scaled_dot_product_attention": _of_fused_attention,
    "multi_head_attention_forward": _of_multihead_attention,
}
