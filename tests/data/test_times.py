import random
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

from lightning_finetune import DataError
from lightning_finetune.data.times import TimeColumns
from lightning_finetune.reading.rows import Row, Table

START = datetime(2022, 11, 3, tzinfo=timezone.utc)
MOMENTS = [START + timedelta(hours=7 * step) for step in random.Random(0).sample(range(2000), 100)]


def chosen(*named, **columns):
    rows = [Row(0, list(map(str, values))) for values in zip(*columns.values(), strict=True)]
    times = TimeColumns(Table(Path("log.csv"), list(columns), lambda: iter(rows[:50])), [], named)
    for row in rows:
        times.add(row.values)
    return times.chosen()


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f%z", "%Y/%m/%d %H:%M", "%Y-%m", "%Y年%m月%d日"),
        *("%d/%m/%Y", "%m/%d/%Y %I:%M %p", "%d/%m/%y", "%d.%m.%Y, %H:%M", "%d-%b-%y", "%B %d, %Y"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S UTC %Y", "%d/%b/%Y:%H:%M:%S %z"),
    ],
)
def test_dates_as_programs_write_them(form):
    cells = [moment.strftime(form) for moment in MOMENTS]
    expected = [datetime.strptime(cell, form).replace(tzinfo=timezone.utc).timestamp() for cell in cells]
    assert chosen(sold=cells).values.tolist() == expected


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("unixReviewTime", lambda moment: int(moment.timestamp())),
        ("created_at", lambda moment: int(moment.timestamp()) * 1000),
        ("ts", lambda moment: moment.timestamp() * 1000 ** (moment.day % 4)),
        ("4", lambda moment: int(moment.timestamp())),
        ("Order Date", lambda moment: moment.timestamp() / 86400 + 25569),
        ("order_time", lambda moment: moment.strftime("%Y%m%d%H%M%S")),
        ("timestamp", lambda moment: (moment - START).total_seconds()),
        ("sold", lambda moment: moment.astimezone(timezone(timedelta(hours=moment.day % 23 - 11))).isoformat()),
    ],
)
def test_numbers_and_zones_keep_their_order(name, written):
    assert chosen(**{name: list(map(written, MOMENTS))}).values.argsort().tolist() == np.argsort(MOMENTS).tolist()


def test_what_holds_no_times():
    days, at = [moment.date() for moment in MOMENTS], np.arange(100)
    numbers = {"order_id": 1_700_000_000 + at, "time": at, "year": 1920 + at, "sales_to_date": at * 999}
    returned = [day if day.day % 2 else "" for day in days]
    versions = [f"{1 + n % 9}.{1 + n % 11}.{10 + n}" for n in at]
    assert chosen(**numbers, birth_date=days, returned_on=returned, exported=days[:1] * 100, app=versions) is None


def test_of_several_columns_the_plain_or_the_latest_counts():
    days = [moment.date() for moment in MOMENTS]
    early = [day - timedelta(400) for day in days]
    assert chosen(signup=early, ordered=days).column == "ordered"
    assert chosen(expires=days, date=early).column == "date"
    assert chosen(0, year=range(1920, 2020), date=days).column == "year"


def test_a_doubtful_order_of_day_and_month_is_settled_by_a_sorted_file_or_stops():
    cells = [f"{day}/{month}/2023" for month in range(1, 13) for day in range(1, 13)]
    assert (np.diff(chosen(date=cells).values) > 0).all()
    with pytest.raises(DataError, match=r"(?s)which number is the day.*data\.split=random"):
        chosen(date=cells[5:] + cells[:5])


def test_a_column_whose_times_end_stops():
    with pytest.raises(DataError, match="no time in 40 of 100 rows, such as 'soon'"):
        chosen(date=[*MOMENTS[:60], *["soon"] * 40])
