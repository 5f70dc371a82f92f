"""What the name of a column says about it."""

import re
import unicodedata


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
# A column with one of these words describes the review, or its author or product, whatever else its name says.
DETAIL_WORDS = _words(
    "id ids index idx unnamed date time timestamp year month day url link name username user reviewer author email "
    "asin sku count num number length len votes vote helpful helpfulness average avg mean total price vine "
    "marketplace split fold prediction predicted confidence"
)
NOT_TEXT_WORDS = DETAIL_WORDS | _words("title headline summary")
NOT_LABEL_WORDS = DETAIL_WORDS | _words("product verified purchase country language lang source")

_KNOWN_WORDS = TEXT_WORDS | LABEL_WORDS | SECOND_CHOICE_LABEL_WORDS | NOT_TEXT_WORDS


def words_of(name: str) -> set[str]:
    """The words of `reviewText`, `review_text` or `Review Text 2`, in lower case and without Latin accents."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", spaced))
    return set(re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", bare).casefold()))


def is_usual_name(cell: str) -> bool:
    """Whether the cell consists of words that name columns, as `star_rating` does and `great rating` does not."""
    if len(cell) > 40 or cell.rstrip().endswith((".", "!")):
        return False
    words = words_of(cell)
    is_identifier = re.fullmatch(r"\w+(\.\w+)*", cell.strip()) is not None
    return bool(words & _KNOWN_WORDS) and (is_identifier or words <= _KNOWN_WORDS | {"product", "customer"})
