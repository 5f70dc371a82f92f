import csv
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_finetune import DataError
from lightning_finetune.data import read_labelled_text
from tests.reading.files import as_csv, read, read_grid, reviews, save, unquoted, with_word_labels

AWKWARD = {2: 'A 9" lid, "sturdy"\n\nthey say;\tno|yes', 7: '"Quoted"', 11: "NA", 12: "ends in a backslash, \\"}


@pytest.mark.filterwarnings("ignore:.*taken for the names")
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", [("text", "label"), ("Meinung", "Note"), None])
def test_separators_line_ends_and_quoting(tmp_path, separator, line_end, quoting, header):
    rows = reviews(texts=AWKWARD)
    content = as_csv(rows, header, delimiter=separator, quoting=quoting).replace("\n", line_end)
    assert read(save(tmp_path, content)) == (rows, [])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.text('ab 15,;|\t"\n\\é\u2028\x85', max_size=15), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    text_first=st.booleans(),
)
def test_reads_back_what_the_csv_module_writes(tmp_path_factory, texts, separator, text_first):
    # One needed pair of quotes shows that this file's writer quotes.
    rows = [['say "hi"', "1"], *([text, str(at % 3)] for at, text in enumerate(texts))]
    header, *rows = [row if text_first else row[::-1] for row in [["text", "label"], *rows]]
    path = save(tmp_path_factory.getbasetemp(), as_csv(rows, header, delimiter=separator))
    assert read_grid(path) == (header, rows)


@pytest.mark.parametrize("seed", range(40))
def test_stray_quotes_in_an_unquoted_tsv_cost_no_row(tmp_path, seed):
    rng = random.Random(seed)
    forms = ['"Opens only {}', 'Closes only {}"', '"Both {}"', 'In "the" middle {}', '"Starts" quoted {}', '" gap {}']
    count = rng.choice([30, 1500])
    rows = reviews(count, seed, {at: rng.choice(forms).format(at) for at in rng.sample(range(count), 2 + seed % 6)})
    rows = with_word_labels(rows) if seed % 3 else rows
    step = -1 if seed % 2 else 1
    content = unquoted([row[::step] for row in rows], ("text", "label")[::step] if seed % 5 else None)
    assert read(save(tmp_path, content, "reviews.tsv")) == (rows, [])


@pytest.mark.parametrize("closing_row", [3, 4, 30])
def test_two_stray_quotes_that_make_a_well_formed_field(tmp_path, closing_row):
    wide = [[f"R{at}", "2", stars, "A title", text] for at, (text, stars) in enumerate(reviews())]
    wide[3][3] = '"So they say'
    wide[closing_row][4] = 'Too small for a 12"'
    path = save(tmp_path, unquoted(wide, ("id", "votes", "stars", "headline", "body")))
    assert read(path) == ([(row[4], row[2]) for row in wide], [])


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("header", [("text", "label"), None])
def test_two_stray_quotes_around_the_whole_file(tmp_path, separator, header):
    rows = [(f"Teapot number {at}", str(at % 3)) for at in range(30)]
    rows[0], rows[-1] = ('"So they say', "1"), ('Too small for a 12"', "2")
    assert read(save(tmp_path, unquoted(rows, header, separator))) == (rows, [])


def test_a_quoted_text_whose_lines_look_like_rows_stays_whole(tmp_path):
    rows = reviews(texts={5: "Looks,5\nPrice,2\nAll in all"})
    assert read(save(tmp_path, as_csv(rows))) == (rows, [])


def test_a_quoted_text_whose_lines_have_as_many_commas_as_rows_stays_whole(tmp_path):
    rows = with_word_labels(reviews(texts={5: "Light, small, quiet\nCheap, too"}))
    content = as_csv([("US", text, label, "web") for text, label in rows], ("country", "text", "label", "source"))
    assert read(save(tmp_path, content)) == (rows, [])


@pytest.mark.parametrize("text", ['Late "and" rare', "Late\nand rare", "Late\tand rare"])
def test_the_first_quotes_come_long_after_the_sample(tmp_path, text):
    rows = reviews(1500, texts={1400: text})
    assert read(save(tmp_path, as_csv(rows, delimiter="\t"))) == (rows, [])


def test_a_quote_that_is_never_closed_costs_at_most_its_row(tmp_path):
    rows = reviews()
    path = save(tmp_path, as_csv(rows[:9]) + '"Never closed, this one,3\n' + as_csv(rows[9:], None))
    assert read(path) == (rows, [11])


@pytest.mark.parametrize(("end", "dropped"), [("It was cut sho", [42]), ("It was\ncut sho", [42, 43])])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_file_that_ends_inside_quotes_does_not_keep_half_a_text(tmp_path, end, dropped, quoting):
    rows = reviews()
    content = as_csv([row[::-1] for row in rows], ("label", "text"), quoting=quoting)
    assert read(save(tmp_path, f'{content}3,"{end}')) == (rows, dropped)


def test_a_comma_that_pushes_a_text_into_an_empty_column_is_reported(tmp_path):
    rows = reviews()
    content = as_csv([(stars, text, "") for text, stars in rows], ("label", "text", "note"))
    path = save(tmp_path, content + "1,Good, but it broke,\n5,Good as it is,checked,\n")
    assert read(path) == ([*rows, ("Good as it is", "5")], [42])


def test_excel_quotes_commas_between_tabs(tmp_path):
    rows = [(f"Good, very {at}" if at in (4, 9) else f"Good one {at}", str(at % 2)) for at in range(40)]
    content = unquoted([(f'"{text}"' if "," in text else text, label) for text, label in rows])
    assert read(save(tmp_path, content)) == (rows, [])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_single_quotes(tmp_path, quoting):
    rows = reviews(texts={3: "It's \"fine\", I'd say"})
    assert read(save(tmp_path, as_csv(rows, quotechar="'", quoting=quoting))) == (rows, [])


def test_backslash_escapes(tmp_path):
    rows = reviews(texts={3: 'They say "best", I do not', 8: 'A 9" lid'})
    assert read(save(tmp_path, as_csv(rows, quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"))) == (rows, [])


@pytest.mark.parametrize("header", [("text", "label"), None])
def test_a_space_after_each_separator(tmp_path, header):
    rows = reviews()
    content = unquoted([(stars, f'"{text}"') for text, stars in rows], header and header[::-1], ", ")
    assert read(save(tmp_path, content)) == (rows, [])


def test_decimal_commas_between_semicolons(tmp_path):
    rows = [(f"Teapot number {at}", str(at % 5)) for at in range(40)]
    content = unquoted([(text, f"{stars},0") for text, stars in rows], None, ";")
    assert read(save(tmp_path, content)) == (rows, [])


def test_a_line_that_declares_the_separator(tmp_path):
    rows = reviews(texts={4: ""})
    assert read(save(tmp_path, "sep=^\n" + as_csv(rows, delimiter="^"))) == (rows[:4] + rows[5:], [7])


def test_doubled_carriage_returns_and_one_inside_a_text(tmp_path):
    rows = reviews(texts={4: "one\rtext"})
    assert read(save(tmp_path, unquoted(rows).replace("\n", "\r\r\n"))) == (rows, [])


def test_rows_of_another_width_are_reported_with_their_lines(tmp_path):
    rows = reviews(texts={0: "two\nlines"})
    result = read_labelled_text(save(tmp_path, as_csv([*rows[:5], ("short",), ("a", "b", "3"), *rows[5:]])))
    assert result.texts == [text for text, _ in rows]
    assert [(line, reason[:19]) for line, reason in result.dropped] == [
        (8, "has 1 field, not 2"),
        (9, "has 3 fields, not 2"),
    ]


def test_unquoted_commas_in_most_texts_are_refused(tmp_path):
    rows = [(f"Good, number {at}", str(at % 2)) for at in range(40)]
    with pytest.raises(DataError, match="line 2: has 3 fields, not 2; a text that holds the separator needs quotes"):
        read(save(tmp_path, unquoted(rows, separator=",")))


@pytest.mark.parametrize("name", ["new.txt", "new.csv"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Good, I think"],
        ["Great", "Cheap, but it broke", '"Best" they said', "Paid 1,200; never again", '"Unclosed'],
        [f"Review {at}, and it was rather nice" for at in range(30)],
        [f"Review {at}" for at in range(30)],
        ["5 stars", "Would buy again, and again"],
    ],
)
def test_one_text_per_line(tmp_path, name, texts):
    assert read_grid(save(tmp_path, "\n".join(texts), name)) == (None, [[text] for text in texts])


@pytest.mark.parametrize("header", [["text"], ["Review Text"], ["raw_opinion"], None])
def test_a_csv_with_one_column_keeps_its_empty_texts(tmp_path, header):
    rows = [[text] for text, _ in reviews(texts={**AWKWARD, 20: ""})]
    assert read_grid(save(tmp_path, as_csv(rows, header))) == (header, rows)


def test_a_click_log_with_no_header_and_empty_fields(tmp_path):
    rng = random.Random(0)
    rows = [
        [
            str(rng.randrange(2)),
            *(rng.choice(["", str(rng.randint(-2, 900))]) for _ in range(13)),
            *(rng.choice(["", f"{rng.getrandbits(32):08x}"]) for _ in range(25)),
            "",
        ]
        for _ in range(200)
    ]
    assert read_grid(save(tmp_path, unquoted(rows, None), "train.txt")) == (None, rows)


@pytest.mark.parametrize("separator", [",", "\t", " ", "::"])
@pytest.mark.parametrize("header", [["a", "b", "c"], None])
def test_a_table_of_numbers(tmp_path, separator, header):
    rows = [[str(at), f"{at / 7:.3f}", str(-at % 3)] for at in range(50)]
    assert read_grid(save(tmp_path, unquoted(rows, header, separator), "table.dat")) == (header, rows)
