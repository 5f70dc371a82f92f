"""How sure a model is of held-out rows, which the model folder stores, and from that when to give no answer."""

from numbers import Real
from typing import Any

import numpy as np

from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import COPY_AGAIN
from lightning_finetune.prediction.served import ServedModel

_CONFIG_KEY = "held_out_sureness"
_SHARES = (0.001, 0.002, 0.005, *(percent / 100 for percent in range(1, 100)))
# Many rows can be equally sure, as in a table. Rounding in another runtime must not put them all below themselves.
_ROUNDING_OF_LOGITS, _ROUNDING_OF_DOUBLES = 1e-3, 1e-12


def stored_sureness(sureness: np.ndarray) -> dict[str, Any]:
    """The key of config.json: for each share, the sureness that so many new rows stay below."""
    if not np.isfinite(sureness).all():
        return {}
    # A new row is as likely to fall into any of the gaps between the sorted rows, or before or after them.
    shares = [share for share in _SHARES if share * (len(sureness) + 1) >= 1]
    values = np.quantile(sureness, shares, method="weibull") if shares else np.zeros(0)
    values -= _ROUNDING_OF_LOGITS * values * (1 - values) + _ROUNDING_OF_DOUBLES
    at_share = dict(zip(map(str, shares), values.tolist(), strict=True))
    return {_CONFIG_KEY: {"rows": len(sureness), "at_share": at_share}}


def least_sureness(model: ServedModel, share: float) -> float:
    """A row that is less sure gets no answer."""
    folder, config = model.folder, model.config
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share < 1:
        raise ConfigError(
            f"abstain is the share of usual rows that get no answer, from 0 to below 1, and not {share!r}.\n"
            "For 5%, give 0.05."
        )
    if share == 0:
        return 0.0
    if not model.task.has_confidence:
        raise ConfigError(
            f"The answers of a {config['task']} model have no confidence, so it cannot tell when to abstain.\n"
            "Leave out abstain."
        )
    if _CONFIG_KEY not in config:
        raise ConfigError(
            f"{folder} does not store how sure the model is of held-out rows, so it cannot tell when to abstain. "
            "An earlier release wrote it, or its run did not end.\nRepeat the run's command with resume=true: "
            "a finished run only writes its files again."
        )
    try:
        rows, at_share = int(config[_CONFIG_KEY]["rows"]), config[_CONFIG_KEY]["at_share"]
        stored = sorted((float(key), float(value)) for key, value in at_share.items())
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{_CONFIG_KEY} in '{folder / 'config.json'}' is damaged.\n{COPY_AGAIN}") from error
    if not stored or share < stored[0][0]:
        way_on = f"Give {stored[0][0]:g} or more" if stored else "Leave out abstain"
        raise ConfigError(
            f"The {rows:,} held-out rows of this model are too few to tell which {100 * share:g}% are least sure.\n"
            f"{way_on}{', or train on more rows' if share >= _SHARES[0] else ''}."
        )
    return float(np.interp(share, *np.transpose(stored)))
