import pytest

from lightning_finetune import DataError, FineTuneWarning
from lightning_finetune.data import read_labelled_text
from lightning_finetune.reading import unpacking
from tests.reading.files import as_csv, read, reviews, save

pytestmark = pytest.mark.filterwarnings("error")

WESTERN = ["Très bon thé, à 20 €", "“Schön”, aber größer", "¡Qué año, señor!", "It’s 3½ cups – naïve", "Não é ruim"]
OTHERS = {
    "cp1254": ["Ürün çok güzel, kargo hızlı", "Beğenmedim, kırık geldi", "Fiyatı düşük, teşekkürler"],
    "cp1250": ["Świetny czajnik, działa", "Zepsuł się po miesiącu", "Příliš hlučná konvice, škoda"],
    "mac-roman": ["Très bon thé, merci", "Schön, aber für mich zu groß", "It’s a café classic"],
    "cp1251": ["Отличный чайник, быстро закипает", "Сломался через неделю, не советую", "Нормально за эти деньги"],
    "cp932": ["とても良い急須です。毎日使っています", "すぐに壊れてしまいました", "値段の割には普通だと思います"],
    "gb18030": ["这个茶壶非常好用，我很喜欢", "用了一个星期就坏了，不推荐", "价格便宜，质量一般"],
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_across_chunks(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(unpacking, "CHUNK_BYTES", 101)
    rows = reviews(200, texts={at: f"Çay 🍵 茶\n{at}" for at in range(3, 200, 3)})
    assert read(save(tmp_path, as_csv(rows).replace("\n", "\r\n").encode(encoding))) == (rows, [])


@pytest.mark.parametrize("first", [0, 9000])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_western_text_wherever_its_first_accent_is(tmp_path, first, encoding):
    rows = reviews(first + 20, texts=dict(enumerate(WESTERN, first)))
    assert read(save(tmp_path, as_csv(rows).encode(encoding))) == (rows, [])


@pytest.mark.parametrize("encoding", OTHERS)
def test_another_code_page_is_guessed_with_a_warning_or_named(tmp_path, encoding):
    rows = [(f"{text} {at}", str(at % 2)) for at, text in enumerate(OTHERS[encoding] * 8)]
    path = save(tmp_path, as_csv(rows).encode(encoding))
    with pytest.warns(FineTuneWarning, match=r"data\.encoding"):
        assert read(path) == (rows, [])
    assert read(path, encoding=encoding) == (rows, [])


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize(
    "text",
    [
        *WESTERN,
        "A café classic",
        "Paid £20",
        "Only € 5",
        "5 × 7",
        "very\xa0good",
        "don´t",
        "OTTO Café",
        "thé\0 ok",
        "don’t",
        "l’autre",
    ],
)
def test_a_few_western_signs_in_english_text_are_no_other_code_page(tmp_path, text, count):
    rows = reviews(texts={at: f"{text} for teapot {at}" for at in range(count)})
    assert read(save(tmp_path, as_csv(rows).encode("cp1252"))) == (rows, [])


@pytest.mark.parametrize("encoding", OTHERS)
def test_another_code_page_is_seen_amid_long_english_text(tmp_path, encoding):
    english = " ".join(text for text, _ in reviews())
    rows = [(f"{english} {text} {english}", str(at % 2)) for at, text in enumerate(OTHERS[encoding] * 4)]
    with pytest.warns(FineTuneWarning, match=r"data\.encoding"):
        assert read(save(tmp_path, as_csv(rows).encode(encoding))) == (rows, [])


@pytest.mark.parametrize("texts", OTHERS.values(), ids=OTHERS)
def test_utf8_with_one_cut_letter_stays_utf8(tmp_path, texts):
    rows = [(f"{text} {at}", str(at % 2)) for at, text in enumerate(texts * 3)]
    assert read(save(tmp_path, as_csv(rows).encode() + "Cut 茶".encode()[:-1] + b",1\n")) == (rows, [11])


def test_a_damaged_row_in_utf8_is_reported(tmp_path):
    rows = reviews(texts={**dict(enumerate(WESTERN)), 20: "BROKEN"})
    result = read_labelled_text(save(tmp_path, as_csv(rows).encode().replace(b"BROKEN", b"caf\xe9")))
    assert result.texts == [text for text, _ in rows if text != "BROKEN"]
    assert [(line, "utf-8" in reason) for line, reason in result.dropped] == [(22, True)]


@pytest.mark.parametrize(("times", "text"), [(4, "Un café"), (200, "Un café"), (4, "Хороший чай")])
def test_utf8_that_is_appended_to_a_western_file_is_not_garbled(tmp_path, times, text):
    rows = reviews(texts=dict(enumerate(WESTERN * times)), count=1000)
    path = save(tmp_path, as_csv(rows).encode("cp1252") + f"{text},5\n".encode())
    with pytest.raises(DataError, match=r"(?s)part of it is UTF-8.*data\.encoding=cp1252"):
        read(path)
    assert read(path, encoding="cp1252")[0][:1000] == rows


@pytest.mark.parametrize("encoding", ["utf-9", "hex", "utf-16"])
def test_a_wrong_encoding_is_named(tmp_path, encoding):
    with pytest.raises(DataError, match=rf"data\.encoding.*{encoding}|{encoding}.*data\.encoding"):
        read(save(tmp_path, as_csv(reviews())), encoding=encoding)


def test_a_western_line_that_is_utf8_by_chance_is_read(tmp_path):
    rows = reviews(texts=dict(enumerate([*WESTERN * 4, "Macht echt Spaß…", "BON CAFÉ…"])), count=100)
    assert read(save(tmp_path, as_csv(rows).encode("cp1252"))) == (rows, [])
