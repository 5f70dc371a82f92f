"""Keys, tokens and passwords, which a run uses and never stores."""

import os
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from lightning_finetune.config_keys import flatten

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"(secret(?!ar)|passw(or)?d|passphrase|credential|authorization|cookie|webhook)"
    r"|(^|_|api|access|auth|private|hub|hf)(key|token)(_?\d+|_id)?$"
    r"|(^|_)(api_keys|auth|pass|pwd|pat|sig|signature|dsn|jwt|bearer)$"
)
# A tokenizer's own tokens, the keys of a mapping, and the shell's folder.
_PLAIN_NAME = re.compile(
    r"(^|_)(pad|unk|cls|sep|mask|bos|eos|per|label|text|input|output|target|sort|group|metric|monitor|state)"
    r"_(key|token)(_id)?$"
)
# A size or an id, as in d_token=192.
_PLAIN_NUMBER = re.compile(r"(key|token)(_?\d+|_id)?=\d{1,5}$")
_URL = re.compile(r"(?P<scheme>\b[a-z][\w+]*://)(?P<user>[^\s'\"]*@)?(?P<host>[^\s/?#'\",}]*)(?P<rest>[^\s'\",}]*)")
_ASSIGNMENT = re.compile(
    r"""(?P<start>(?<![\w-])(?P<name>[\w-]+)['"]?(=|: ?))(?P<value>'[^']*'|"[^"]*"|\[[^]]*]|[^\s,;&{}]+)"""
)
_KNOWN_SHAPE = re.compile(
    r"\b(Bearer +|hf_(?=\w{30})|sk-(?=\S{20})|gh[pousr]_|github_pat_|glpat-|xox[a-z]-)[\w.+/=-]{8,}"
)
# A shorter secret is hidden under its own key only: it could be a part of any text.
_SHORTEST_TO_SEARCH = 6


class Credentials:
    """Those of a config and of the environment. A name tells them, or their shape, their source or their URL."""

    def __init__(self, config: Mapping[str, Any], shown: Container[str] = ()) -> None:
        """`shown` are the keys whose values the run shows anyway."""
        variables = {name: value for name, value in os.environ.items() if name != "PWD"}
        found = _taken_from(variables, config, shown)
        map_values([config, variables], lambda value, is_secret: found.update(_secrets_in(value, is_secret)))
        self._known = sorted((each for each in found if len(each) >= _SHORTEST_TO_SEARCH), key=len, reverse=True)

    def hidden_in(self, value: Any) -> Any:
        """A text, or a copy of nested settings, with none of them left."""
        return map_values(value, self.hidden_value)

    def hidden_value(self, value: Any, is_secret: bool) -> Any:
        if is_secret:
            return HIDDEN
        if not isinstance(value, str):
            return value
        for secret in self._known:
            value = value.replace(secret, HIDDEN)
        value = _URL.sub(_without_login, _KNOWN_SHAPE.sub(HIDDEN, value))
        return _without_assigned(value)


def is_hidden(value: Any) -> bool:
    """Whether a stored setting lacks a part, and so cannot be compared."""
    return HIDDEN in str(value)


def _names_a_secret(name: str, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    is_plain = _PLAIN_NAME.search(words) or _PLAIN_NUMBER.search(f"{words}={value}")
    return bool(_SECRET_NAME.search(words)) and not is_plain


def map_values(value: Any, change: Callable[[Any, bool], Any], is_secret: bool = False) -> Any:
    """A copy of nested settings, with `change(value, whether its name makes it a secret)` for each value."""
    if isinstance(value, list):
        return [map_values(item, change, is_secret) for item in value]
    if not isinstance(value, Mapping):
        return change(value, is_secret and type(value) in (str, int) and value != "")
    # All that lies under a secret's name is secret. An entry of callbacks, regularize or unfreeze has any name.
    is_secret = is_secret and "_target_" not in value and "pattern" not in value
    return {key: map_values(item, change, is_secret or _names_a_secret(str(key), item)) for key, item in value.items()}


def _secrets_in(value: Any, is_secret: bool) -> list[str]:
    if is_secret:
        return [str(value)]
    return [(url["user"] or "").partition(":")[2].removesuffix("@") for url in _URL.finditer(str(value))]


def _taken_from(variables: Mapping[str, str], config: Mapping[str, Any], shown: Container[str]) -> set[str]:
    """What a user's own setting has from the environment is secret under any name, unless the run shows it anyway."""
    texts = {key: value for key, value in flatten(config).items() if isinstance(value, str)}
    public = " ".join(text for key, text in texts.items() if key in shown)
    return {text for text in set(texts.values()) & set(variables.values()) if text not in public}


def _without_login(url: re.Match[str]) -> str:
    """The path of a web address can be the key itself, as a chat's hook is, so only one to a file stays."""
    path, mark, _ = url["rest"].partition("?")
    if url["scheme"].startswith("http") and path.strip("/") and not re.search(r"\.[a-z]\w{0,11}$", path):
        path = f"/{HIDDEN}"
    return f"{url['scheme']}{f'{HIDDEN}@' if url['user'] else ''}{url['host']}{path}{mark and f'?{HIDDEN}'}"


def _without_assigned(text: str) -> str:
    """As in an override, a header or a connection string."""

    def replaced(pair: re.Match[str]) -> str:
        is_secret = _names_a_secret(pair["name"], pair["value"])
        return pair["start"] + (HIDDEN if is_secret else _without_assigned(pair["value"]))

    return _ASSIGNMENT.sub(replaced, text)
