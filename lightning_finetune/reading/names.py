"""What the name of a column says about it."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from lightning_finetune.reading.limits import MAX_COLUMNS


def _words(listing: str) -> frozenset[str]:
    return frozenset(listing.split())


TEXT_WORDS = _words(
    "text texts review reviews reviewtext body content comment comments sentence sentences message tweet tweets "
    "feedback utterance document phrase texte texto testo tekst kommentar rezension commentaire avis comentario "
    "resena recensione commento metin yorum gorus текст отзыв 文本 评论 レビュー 本文"
)
LABEL_WORDS = _words(
    "label labels target class rating ratings star stars score overall sentiment polarity feedback liked "
    "bewertung sterne klasse etiquette etoiles etiqueta estrellas puntuacion nota voto stelle sentimiento sentimento "
    "etiket puan durum duygu оценка метка 标签 评分 ラベル 評価"
)
# These are the label only where no column has a name from the list above.
SECOND_CHOICE_LABEL_WORDS = _words("category categories topic intent emotion genre y kategorie categorie categoria")
LIST_WORDS = _words("tags labels categories topics genres emotions aspects classes intents")
# A column with one of these words describes the review, or its author or product, whatever else its name says.
DETAIL_WORDS = _words(
    "id ids index idx unnamed date time timestamp year month day url link name username user reviewer author email "
    "asin sku count num number length len votes vote helpful helpfulness average avg mean total price vine "
    "marketplace split fold prediction predicted confidence"
)
NOT_TEXT_WORDS = DETAIL_WORDS | _words("title headline summary reply response")
NOT_LABEL_WORDS = DETAIL_WORDS | _words("product verified purchase country language lang source")
# A column of 0 and 1 with one of these words describes the row, and is no label.
NOT_FLAG_WORDS = _words("id index idx unnamed split fold verified vine votes prediction predicted")
# Where a column holds some of these, another of them is one more class and not the column's name.
_CLASS_WORDS = _words("positive negative neutral mixed pos neg neu good bad ok okay other unknown unsure")

_KNOWN_WORDS = TEXT_WORDS | LABEL_WORDS | SECOND_CHOICE_LABEL_WORDS | NOT_TEXT_WORDS


@lru_cache(maxsize=MAX_COLUMNS)
def words_of(name: str) -> frozenset[str]:
    """The words of `reviewText`, `review_text` or `Review Text 2`, in lower case and without Latin accents."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", spaced))
    return frozenset(re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", bare).casefold()))


def is_usual_name(cell: str) -> bool:
    """Whether the cell consists of words that name columns, as `star_rating` does and `great rating` does not."""
    name = cell.strip()
    if not name or len(name) > 40 or name[0].isdigit() or name.endswith((".", "!")):
        return False
    words = words_of(name)
    return bool(words & _KNOWN_WORDS) and (_is_identifier(name) or words <= _KNOWN_WORDS | {"product", "customer"})


def is_usual_class(cell: str) -> bool:
    return cell.lower().removesuffix(".") in _CLASS_WORDS


def has_unknown_word(cell: str) -> bool:
    return not words_of(cell) <= _KNOWN_WORDS


def is_text_name(cell: str) -> bool:
    return is_usual_name(cell) and bool(words_of(cell) & TEXT_WORDS)


def is_usual_header(cells: Sequence[str]) -> bool:
    """Whether the cells name a text column and at least one more."""
    usual = [cell for cell in cells if is_usual_name(cell)]
    return len(usual) > 1 and any(map(is_text_name, usual))


def header_score(cells: Sequence[str]) -> int:
    """How surely the cells name texts and labels: `text,label` more than the title `Customer reviews, ratings`."""
    roles = [cell for cell in cells if is_usual_name(cell) and words_of(cell) & (TEXT_WORDS | LABEL_WORDS)]
    return len(roles) + sum(_is_identifier(cell.strip()) for cell in roles)


def _is_identifier(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*", name) is not None
