"""How a tagger cuts a text into words: by a regular expression, which the training file's own words settle.

Training, scoring and prediction all cut by it, so a cut within one of the file's words does no harm: the model learns
a tag for each part. A missing cut does, so a sign joins only where the file leaves little doubt.

Patterns are in the syntax that `tokenizers` and Java share, and hold signs but no word of the file.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from lightning_finetune.extras import import_extra

# From a text to the start and end of each word.
Cutter = Callable[[str], list[tuple[int, int]]]

# Thai, Lao, Burmese, Khmer, Chinese and Japanese put no space between words, so there each letter is one.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_HALF_WIDTH_KANA = re.compile("[\uff66-\uff9f]")
_HANGUL = re.compile("[\u1100-\u11ff\uac00-\ud7af]")
# Accents, and characters that cannot be seen, stay with the character before them.
_ATTACHED = r"\p{M}\p{Cf}"
# In a word's shape these stand for a letter or digit, for one of Hangul, and for one that is a word by itself.
_LETTER, _SYLLABLE, _ALONE = "a", "h", "x"
_LETTERS = _LETTER + _SYLLABLE
_SIGNS_BETWEEN_LETTERS = re.compile(rf"(?<=[{_LETTERS}]) ?([^{_LETTERS}{_ALONE}\s]{{1,3}}) ?(?=[{_LETTERS}])")
# So many times as often as the other way leaves little doubt.
_CLEARLY = 4


def find_pattern(sentences: Iterable[str]) -> str:
    """The pattern of a word. These sentences have a space between their words, and nowhere else."""
    shapes = "\n".join(" ".join("".join(map(_shape, sentence)).split()) for sentence in sentences)

    def joints(letter: str, gap: str) -> int:
        return len(re.findall(f"{letter}{gap}(?={letter})", shapes))

    single = rf"\S[{_ATTACHED}]*"
    if joints(_LETTER, " ") > _CLEARLY * joints(_LETTER, ""):
        return single
    apart = [UNSPACED, _HALF_WIDTH_KANA]
    # Korean has spaces, but files often have a line for each syllable or morpheme.
    if joints(_SYLLABLE, " ") > joints(_SYLLABLE, ""):
        apart.append(_HANGUL)
    ranges = "-".join(map(_escaped, "".join(each.pattern[1:-1] for each in apart).split("-")))
    letters = rf"[\p{{L}}\p{{N}}&&[^{ranges}]]"
    run = f"{letters}[{letters}{_ATTACHED}]*"
    within, between = Counter[str](), Counter[str]()
    for found in _SIGNS_BETWEEN_LETTERS.finditer(shapes):
        (within if found[0] == found[1] else between)[found[1]] += 1
    joining = "|".join(_escaped(signs) for signs in sorted(within) if within[signs] > _CLEARLY * between[signs])
    return f"@?{run}(?:(?:{joining}){run})*|{single}" if joining else f"@?{run}|{single}"


def cutter(pattern: str) -> Cutter:
    tokenizers = import_extra("tokenizers", "text", "A text model")
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
    return lambda text: [place for _, place in split.pre_tokenize_str(text)]


def spaced(text: str, cut: Cutter) -> str:
    return " ".join(text[start:end] for start, end in cut(text))


@cache
def _shape(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] not in "LN":
        return "" if category[0] == "M" or category == "Cf" else character
    if UNSPACED.match(character) or _HALF_WIDTH_KANA.match(character):
        return _ALONE
    return _SYLLABLE if _HANGUL.match(character) else _LETTER


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
