import gzip

import chardet
import pytest

from lightning_finetune import DataError, FineTuneWarning
from lightning_finetune.reading import unpacking
from tests.reading.files import as_csv, read, reviews, save

pytestmark = pytest.mark.filterwarnings("error")

TEXTS = {
    "cp1252": [
        "Je suis très content de cette théière, et le thé reste chaud pendant des heures.",
        "Le couvercle est déjà cassé, mais le vendeur a répondu à toutes les questions.",
        "Elle est un peu chère pour ce que c’est, et la livraison a été très longue.",
    ],
    "cp1254": [
        "Bu çaydanlık çok güzel, herkese tavsiye ederim ve kargo da bir günde geldi.",
        "Ürünü hiç beğenmedim, kapağı kırık olarak geldi ve satıcı bana cevap vermedi.",
        "Fiyatına göre iyi bir ürün ama daha büyük olmasını beklerdim, yine de teşekkürler.",
    ],
    "cp1251": ["Отличный чайник, быстро закипает", "Сломался через неделю, не советую", "Нормально за эти деньги"],
    "cp932": ["とても良い急須です。毎日使っています", "すぐに壊れてしまいました", "値段の割には普通だと思います"],
    "gb18030": ["这个茶壶非常好用，我很喜欢", "用了一个星期就坏了，不推荐", "价格便宜，质量一般"],
}


def rows_in(encoding):
    return [(f"{text} {at}", str(at % 2)) for at, text in enumerate(TEXTS[encoding] * 8)]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(unpacking, "CHUNK_BYTES", 101)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_unicode_across_chunks(tmp_path, small_chunks, encoding):
    rows = reviews(200, texts={at: f"Çay 🍵 茶\n{at}" for at in range(3, 200, 3)})
    assert read(save(tmp_path, as_csv(rows).replace("\n", "\r\n").encode(encoding))) == (rows, [])


@pytest.mark.parametrize("content", [as_csv(reviews()).encode("utf-16-le"), as_csv(reviews()) + "\x1a" + "\0" * 500])
def test_plain_letters_among_zeros(tmp_path, content):
    assert read(save(tmp_path, content)) == (reviews(), [])


def test_chardet_is_asked_once_and_sees_only_a_sample_from_the_first_accent_on(tmp_path, small_chunks, monkeypatch):
    samples, detect = [], chardet.detect
    monkeypatch.setattr(chardet, "detect", lambda data, **options: samples.append(data) or detect(data, **options))
    rows = reviews(400, texts={200: "Un café", 399: "Du thé"})
    assert read(save(tmp_path, gzip.compress(as_csv(rows).encode()))) == (rows, [])
    assert [("café".encode() in sample, len(sample)) for sample in samples] == [(True, 16 * 101)]


@pytest.mark.parametrize("encoding", TEXTS)
def test_a_code_page_is_guessed_with_a_warning_or_named(tmp_path, encoding):
    path = save(tmp_path, as_csv(rows_in(encoding)).encode(encoding))
    with pytest.warns(
        FineTuneWarning, match=rf"line 2: .*Read as {encoding}.*{TEXTS[encoding][0][:12]}.*data\.encoding"
    ):
        assert read(path) == (rows_in(encoding), [])
    assert read(path, encoding=encoding) == (rows_in(encoding), [])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_guess_in_doubt_is_refused_until_the_encoding_is_named(tmp_path, line_end):
    rows = reviews(texts={20: "A café classic"})
    path = save(tmp_path, as_csv(rows, lineterminator=line_end).encode("cp1252"))
    with pytest.raises(DataError, match=r"(?s)line 22: .*in doubt.*A caf.*data\.encoding="):
        read(path)
    assert read(path, encoding="cp1252") == (rows, [])


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("language", TEXTS)
def test_utf8_with_one_cut_letter_is_refused_with_its_line(tmp_path, language, start):
    content = f"{start}{as_csv(rows_in(language))}Cut 茶".encode()[:-1] + b",1\n"
    with pytest.raises(DataError, match=r"(?s)line 26: .*data\.encoding"):
        read(save(tmp_path, content))


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16", b"\xd8\xd8")])
@pytest.mark.parametrize("at", [150, 199])
def test_damage_past_the_sample_is_refused_with_its_line(tmp_path, small_chunks, encoding, damage, at):
    content = as_csv(reviews(200, texts={1: "Un café", at: "Broken ¤"})).encode(encoding)
    with pytest.raises(DataError, match=rf"(?s)line {at + 2}: some bytes are not {encoding}.*data\.encoding"):
        read(save(tmp_path, content.replace("¤".encode(encoding)[-2:], damage)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrules_the_setting(tmp_path, encoding):
    rows = rows_in("cp1251")
    assert read(save(tmp_path, as_csv(rows).encode(encoding)), encoding="cp1252") == (rows, [])


@pytest.mark.parametrize("encoding", ["utf-9", "hex", "utf-16", "ascii"])
def test_a_wrong_encoding_is_named(tmp_path, encoding):
    with pytest.raises(DataError, match=rf"(?s)data\.encoding.*{encoding}|{encoding}.*data\.encoding"):
        read(save(tmp_path, as_csv(rows_in("cp1252"))), encoding=encoding)
