from datetime import datetime

import pytest

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.catalog import Catalog

HEADER = "id,file_name,file_index,img_type,time_utc,data_max,pct_missing"
EVENTS = [
    ("S2", "2019-01-01 00:00", "0.0"),
    ("S1", "2018-12-25 13:00", "0.0"),
    ("S3", "2019-01-01 00:01", "0.0"),
    ("S4", "2019-06-01 00:00", "0.0"),
    ("S5", "2019-06-01 00:01", "0.0"),
    ("S6", "2019-07-02 18:30", "0.0"),
    ("S7", "2019-07-02 18:30", "0.0005"),
]
EXPECTED = [["S1", "S2"], ["S3", "S4"], ["S5", "S6"]]


def table(events=EVENTS, time_format="%Y-%m-%d %H:%M:%S"):
    rows = [
        f"{name},vil/2019/a.h5,{index},vil,{datetime.fromisoformat(time):{time_format}},254.0,{missing}"
        for index, (name, time, missing) in enumerate(events)
    ]
    return "\n".join([HEADER, *rows, ""])


def semicolons(text):
    return text.replace(",", ";").replace(".0", ",0")


@pytest.fixture
def splits(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "CATALOG.csv"
        path.write_bytes(text.encode(encoding))
        catalog = Catalog(path)
        return [list(catalog.events(split).id) for split in ("train", "val", "test")]

    return read


def test_a_time_on_a_cut_belongs_to_the_earlier_split(splits):
    assert splits(table()) == EXPECTED


def test_ids_are_dropped_if_still_repeated_after_the_other_rules(splits):
    repeats = [
        ("S1", "2018-12-25 13:00", "0"),  # drops S1
        ("S3", "2019-01-01 00:01", "0.5"),  # goes first, as incomplete
    ]
    other_image = "S4,ir069/2019/a.h5,0,ir069,2019-06-01 00:00:00,-12.5,0\n"
    assert splits(table(EVENTS + repeats) + other_image) == [["S2"], ["S3", "S4"], ["S5", "S6"]]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda text: "\ufeff" + text.replace("\n", "\r\n"), id="windows"),
        pytest.param(semicolons, id="semicolons and decimal commas"),
        pytest.param(lambda text: text.replace(",", "\t"), id="tabs"),
        pytest.param(lambda text: text.replace(",", " , "), id="spaces"),
        pytest.param(lambda text: text.replace(HEADER, HEADER.upper()).replace(",vil,", ",VIL,"), id="case"),
        pytest.param(lambda text: text.replace("\n", "\n\n,,,,,,\n"), id="blank rows"),
        pytest.param(lambda text: "SEVIR, my copy\n\n" + semicolons(text) + "Total\n", id="title and footer"),
        pytest.param(lambda text: text.replace("254.0,0.0005", ",1.0"), id="all missing, so no maximum"),
    ],
)
def test_a_saved_catalog_gives_the_same_split(splits, change):
    assert splits(change(table())) == EXPECTED


@pytest.mark.parametrize(
    "time_format",
    [
        "%m/%d/%y %H:%M",
        "%d/%m/%Y %H:%M",
        "%d.%m.%y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%Y/%m/%d %H:%M",
        "%d-%b-%y %H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M UTC",
    ],
)
def test_other_spellings_of_the_times_give_the_same_split(splits, time_format):
    assert splits(table(time_format=time_format)) == EXPECTED


def test_a_time_zone_is_converted_to_utc(splits):
    assert splits(table([("S1", "2019-05-31 20:00", "0")], "%Y-%m-%d %H:%M-05:00")) == [[], [], ["S1"]]


def test_day_and_month_may_be_unknown_only_where_the_split_does_not_depend_on_them(splits):
    assert splits(table([("S1", "2019-07-08 12:00", "0")], "%m/%d/%Y %H:%M")) == [[], [], ["S1"]]
    with pytest.raises(DataError, match=r"Line 2 .* '07/02/2019 12:00'.* day and month"):
        splits(table([("S1", "2019-07-02 12:00", "0")], "%m/%d/%Y %H:%M"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        (table().replace("time_utc", "time"), "0 columns named time_utc"),
        (table().replace("data_max", "id"), "2 columns named id"),
        (table(time_format="%Y-%m-%d"), "Line 2 .* time of day"),
        (table().replace("2019-06-01 00:01:00", "43617.0007"), "Line 6 .* time_utc '43617.0007'"),
        (table().replace("2019-06-01 00:01:00", "6/1/19 0:01"), "Line 6 .* time_utc"),
        ("Title\n" + table().replace("0.0005", "#NAME?"), "Line 9 .* pct_missing '#NAME"),
        (table().replace(",0.0\n", ",0.00\n"), "pct_missing '0.00'.* unrounded"),
        (table().replace(",3,vil", ",1.000,vil"), "Line 5 .* file_index '1.000'"),
        (table().replace(",3,vil", ",3,vil."), "Line 5 .* img_type 'vil.'"),
        (table().replace("S4,", ","), "Line 5 .* id ''"),
        (table().replace("254.0", ""), "Line 2 .* data_max ''"),
        (table().replace("0.0005", "0,0005"), "not a regular table"),
        (table()[:-25], "Line 8 "),
    ],
    ids=lambda value: None if "\n" not in value else "catalog",
)
def test_a_catalog_that_could_give_another_split_is_refused(splits, text, message):
    with pytest.raises(DataError, match=message):
        splits(text)


def test_another_encoding_is_refused_with_the_way_out(splits):
    with pytest.raises(DataError, match="UTF-8"):
        splits(table(), "utf-16")


def test_real_rows_split_alike_as_published_and_from_a_spreadsheet(test_data):
    published, saved = (Catalog(test_data / "sevir" / f"CATALOG{name}.csv") for name in ("", "_spreadsheet"))
    for split, count in [("train", 0), ("val", 424), ("test", 101)]:
        ours, theirs = (c.events(split)[["id", "file_name", "file_index"]] for c in (published, saved))
        assert len(ours) == count
        assert ours.to_numpy().tolist() == theirs.to_numpy().tolist()
