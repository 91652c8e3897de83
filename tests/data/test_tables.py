"""`read_table` on files as people save them."""

import csv
import datetime
import gzip
import io
import os
import re
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.data import table_bulk, table_files
from labkit.data.tables import read_table

CLEAN = "name,kg,legs\nZoë,1234.5,4\nRex,,2\nTom,-0.25,4\n"
EXPECTED = {"name": ["Zoë", "Rex", "Tom"], "kg": [1234.5, None, -0.25], "legs": [4, 2, 4]}
ROWS = [["name", "kg", "legs"], ["Zoë", 1234.5, 4], ["Rex", None, 2], ["Tom", -0.25, 4]]


def read(content, **options):
    content = content.encode() if isinstance(content, str) else content
    return values(read_table(io.BytesIO(content), **options))


def values(frame):
    return {name: [None if pd.isna(v) else v for v in frame[name].tolist()] for name in frame}


def column(*cells, separator="\t", **options):
    lines = [f"x{separator}y", *(f"{cell}{separator}1" for cell in cells)]
    return read("\n".join(lines), **options)["x"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def public(name):
    path = Path(os.environ.get("LABKIT_DATA", "nowhere")) / name
    if not path.is_file():
        pytest.skip(f"needs {name} in LABKIT_DATA")
    return path


def test_a_byte_order_mark_a_large_id_and_three_ways_to_write_a_cell(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text('id,x,y\n16777217,"1.5",0\n2, NA,1\n3,,1\n', encoding="utf-8-sig")
    assert values(read_table(path)) == {
        "id": [16777217, 2, 3],
        "x": [1.5, None, None],
        "y": [0, 1, 1],
    }


def test_question_marks_among_numbers():
    horsepower = read_table(public("auto_mpg/mpg.csv"))["horsepower"]
    assert (horsepower.dtype, len(horsepower), horsepower.isna().sum()) == (np.float64, 398, 6)


def test_semicolons_and_a_quoted_header():
    path = public("wine_quality/winequality-red.csv")
    assert read_table(path).shape == (1599, 12)
    assert values(read_table(path)) == values(pd.read_csv(path, sep=";"))


SAME = {
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": "name  kg  legs\nZoë  1234.5  4\nRex  NA\t2\nTom -0.25 4\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'name,kg,legs\nZoë,"1234,5",4\nRex,,2\nTom,"-0,25",4\n',
    "thousands points": "name;kg;legs\nZoë;1.234,5;4\nRex;-;2\nTom;-0,25;4\n",
    "thousands spaces": "name;kg;legs\nZoë;1\u202f234,5;4\nRex;n/a;2\nTom;−0,25;4\n",
    "units and brackets": 'name,kg,legs\nZoë,"1,234.5 kg",4\nRex,#N/A,2\nTom,(0.25 kg),4\n',
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "separate accents": CLEAN.replace("ë", "e\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
    "spaces": ' name , kg,legs \n "Zoë" , 1234.5 ,4\n\xa0Rex, ,2\nTom,-0.25, 4 \n',
    "empty rows": "\n" + CLEAN.replace("Rex", "\n,,\n  \nRex") + ",,\n\n",
    "title": "Pets, large and small\n\n" + CLEAN,
    "padded title": "Pets,,\n,,\n" + CLEAN,
    "details": "Exported by,Ann\nRows,3\n" + CLEAN,
    "comments": "# weighed, counted, checked, and signed\n" + CLEAN + "# end\n",
    "group names": "Who,Body,\n" + CLEAN,
    "units row": CLEAN.replace("legs\n", "legs\n,(kg),count\n"),
    "rule": CLEAN.replace("legs\n", "legs\n,-,---\n"),
    "totals": CLEAN + "Total,1234.25,10\n",
    "footnote": CLEAN + "\nWeighed in May\nSource: the vet,,\n",
    "repeated header": CLEAN.replace("Tom", "name,kg,legs\nTom"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "workbook": workbook(pets=ROWS),
    "workbook with a cover": workbook(cover=[["Pets"], ["by", "Ann"]], pets=ROWS),
    "workbook with margins": workbook(pets=[[], [None, "Pets"], *([None, *row] for row in ROWS)]),
}


WARNINGS = {
    "windows": "not Unicode, and was read as Windows-1252.*Zoë",
    "empty rows": "no values were left out: line 5",
    "title": "above line 3 was left out.*header_line=3",
    "padded title": "above line 3",
    "details": "above line 3",
    "comments": "above line 2.*from line 6 on",
    "group names": "above line 2",
    "units row": "Line 2 was left out: it holds units",
    "rule": "Line 2 was left out",
    "totals": "Line 5 was left out: it holds the sums",
    "footnote": "from line 6 on",
    "repeated header": "column names were left out: line 4",
    "workbook with margins": "above line 3",
}


def read_with_warnings(content, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = read(content, **options)
    assert all(warning.filename == __file__ for warning in caught)
    return table, " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", SAME)
def test_an_untidy_file_reads_as_the_clean_one_and_says_what_it_left_out(name):
    table, said = read_with_warnings(SAME[name])
    assert table == EXPECTED
    assert re.search(WARNINGS.get(name, "^$"), said)


def test_the_options_that_warnings_name_silence_them():
    assert read(SAME["title"], header_line=3) == EXPECTED
    assert read(SAME["windows"], encoding="cp1252") == EXPECTED


def test_a_file_in_two_encodings_is_not_read_in_silence():
    with pytest.warns(UserWarning, match="not Unicode.*ZoÃ«"):
        read("a,b\nZoë,1\n".encode() + b"Jos\xe9,2\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("word", ["US$ €", "😀✅", "東京", "ação“œ”", "ÉéÉ§¶"])
def test_unicode_is_found_however_odd_its_words_are(word, encoding):
    assert read(f"a\n{word}\n{word}\n".encode(encoding)) == {"a": [word, word]}


@pytest.mark.parametrize(
    "content, rows, message",
    [
        ("word,n\nthe,10\nof,7\ntotal,3\n", 3, "^$"),
        ("word,n\nthe,0\nof,0\nsum,0\n", 3, "^$"),
        ("word,n\nthe,10\nof,7\ntotal,\n", 3, "Line 4 starts with 'total'"),
        ("word,kind\nthe,article\nof,other\nTotal,2\n", 3, "Line 4 starts with 'Total'"),
        ("word,kind\nthe,article\ntotal,noun\n", 2, "^$"),
        ("word,a,b,c\nthe,1,5,9\nof,2,5,9\ntotal,3,1,1\n", 3, "Line 4 starts"),
        ("word,n\nthe,10\nof,7\nTotal,18\n", 3, "Line 4 starts with 'Total', but was read as data"),
        ("word,n\nthe,10\nof,7\nTotal,17\n", 2, "Line 4 was left out"),
        ("id;eur\n1;1.000,5\n2;?\n3;0,25\nSumme:;1.000,75 €\n", 3, "Line 5 was left out"),
        ("a,n,mean\nx,1,2.5\ny,2,3.5\nTotal,3,3\n", 2, "Line 4 was left out"),
        ("a,share\nx,33.33\ny,33.33\nz,33.33\nTotal,100\n", 3, "Line 5 was left out"),
        ("0,1,2\n5,6,7\n0,1,2\n8,9,9\n", 3, "^$"),
        ("yes,no\nno,no\nyes,no\n", 1, "column names were left out: line 3"),
        ("a,b\n1,2\n,\n3,4\n,\n", 2, r"no values were left out: line 3\."),
        ("a\n1\n\n3\n", 2, "no values were left out: line 3"),
        (workbook(s=[["a", "b"], [1, 2], [], [3, 4]]), 2, "no values were left out: line 3"),
        ("a,b\n-,-\n1,2\n3,4\n", 2, "Line 2 was left out"),
        ("word,n\nthe,10\nnote,\n", 1, "from line 3 on"),
    ],
    ids=range(18),
)
def test_no_row_is_dropped_in_silence(content, rows, message):
    table, said = read_with_warnings(content)
    assert len(next(iter(table.values()))) == rows and re.search(message, said)


LONG = [[str(n), f"{n / 7!r}", "" if n % 9 == 0 else "3", f"w{n % 3}"] for n in range(1000)]


def long_file(*changes, separator=","):
    """A table of 1,000 rows, with the lines in `changes` put in after row 500."""
    rows = [",".join(row) for row in [["id", "x", "gaps", "word"], *LONG]]
    return "\n".join([*rows[:501], *changes, *rows[501:]]).replace(",", separator) + "\n"


def outcome(content, **options):
    try:
        return read_with_warnings(content, **options)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("separator, decimal", [(",", "."), ("\t", "."), (";", ",")])
def test_a_long_file_is_read_exactly_and_mostly_by_pandas(monkeypatch, separator, decimal):
    split, split_rows = [], table_bulk.split_rows
    monkeypatch.setattr(
        table_bulk, "split_rows", lambda *part: (split.append(r) or r for r in split_rows(*part))
    )
    body = long_file(separator=separator).replace(".", decimal).replace("w1", '"w1"')
    table, said = read_with_warnings(f"Title\n\n{body}" + separator.join(["Total", "", "2664", ""]))
    assert table == {
        "id": list(range(1000)),
        "x": [n / 7 for n in range(1000)],
        "gaps": [None if n % 9 == 0 else 3 for n in range(1000)],
        "word": [f"w{n % 3}" for n in range(1000)],
    }
    assert "Line 1004 was left out" in said and 0 < len(split) < 500


@pytest.mark.parametrize(
    "line",
    [
        *("", " ,,,", '"","","",""', "id,x,gaps,word", "1,2", "1,2,3,w,", "1,2,3,w,5", "#,1,2,w"),
        *('1,2,3,"a\n\nb,c"', '1,2,3,5"', '1,2,3,"open', '1,2,3, "a,b"', '1,2,3,"a""b" c'),
        *("1,?,None,NA", "1, NA ,-,007", "1_2,1e3,inf,true", '1,"1,5",3,w', "1,2,1.000,w\0"),
        *("9007199254740993,1,9007199254740993,w", "99999999999999999999,1,2,w", "1,2 kg,３,w"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"header_line": 0}], ids=str)
def test_pandas_changes_nothing_about_an_odd_line_in_a_long_file(monkeypatch, line, options):
    content = long_file(line)
    fast = outcome(content, **options)
    monkeypatch.setattr(table_bulk.Bulk, "__init__", lambda *_: int("no bulk"))
    assert fast == outcome(content, **options)


def test_a_line_with_256_cells_too_many_is_refused():
    with pytest.raises(ValueError, match="Too many cells in line 502"):
        read(long_file("1," * 259 + "1"))


def test_a_line_is_counted_rightly_far_into_a_long_file():
    with pytest.raises(ValueError, match="Too few cells in line 505"):
        read(long_file('1,2,3,"two\nlines"', "", "1,2"))


def test_a_frame_is_tidied_and_left_unchanged():
    frame = pd.DataFrame({" name": ["Zoë ", "Rex", "Tom"], "kg": [1234.5, "?", "-0.25"]})
    frame = frame.assign(legs=[4, 2, 4]).set_axis([7, 7, 3])
    before = frame.copy()
    assert values(read_table(frame)) == EXPECTED
    assert read_table(frame).index.tolist() == [7, 7, 3]
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["9007199254740993", ""], [9007199254740993, None]),
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["45%", "7.5 %"], [45, 7.5]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["0,123", "2,345"], [0.123, 2.345]),
        (["1e3", "-inf"], [1000, -np.inf]),
        (["TRUE", "false", ""], [True, False, None]),
        (["None", "Mild", "-"], ["None", "Mild", None]),
        (["None", "2"], [None, 2]),
        (["+", "-"], ["+", "-"]),
        (["1_2", "3_4"], ["1_2", "3_4"]),
        (["1st", "2nd"], ["1st", "2nd"]),
        (["1.2.3", "1.4.0"], ["1.2.3", "1.4.0"]),
        (["2 kg", "500 g"], ["2 kg", "500 g"]),
        (["1.5", "2,5"], ["1.5", "2,5"]),
        (["2024-55-66", "2024-77-01"], ["2024-55-66", "2024-77-01"]),
        (["Total", "Part", "Total"], ["Total", "Part", "Total"]),
    ],
)
def test_cells(cells, expected):
    assert column(*cells) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-01"],
        ["31/01/2024", "01/02/2024"],
        ["1/31/24", "2/1/24"],
        ["31.1.2024", "1.2.2024"],
        ["31 Jan 2024", "February 1, 2024"],
        ["2024-01-31T01:00+01:00", "2024-02-01 00:00Z"],
    ],
)
def test_dates(cells):
    assert column(*cells, "") == [pd.Timestamp(2024, 1, 31), pd.Timestamp(2024, 2, 1), None]


def test_one_column_settles_how_another_is_read():
    assert read("a;b\n1.234;0,5\n987;1,5\n")["a"] == [1234, 987]
    assert read("a;b\n1.234;0.5\n987;1.5\n")["a"] == [1.234, 987]
    assert read("a,b\n01/02/2024,1/31/2024\n")["a"] == [pd.Timestamp(2024, 1, 2)]


def test_a_workbooks_numbers_are_never_in_doubt():
    rows = [["a", "b", "c"], [1.234, "0,5", datetime.date(2024, 2, 1)]]
    assert read(workbook(s=rows)) == {"a": [1.234], "b": [0.5], "c": [pd.Timestamp(2024, 2, 1)]}


@pytest.mark.parametrize(
    "content, names",
    [
        (",a\n0,1.5\n1,2.5\n", ["column_1", "a"]),
        ("0,1,label\n0.5,0.1,a\n0.2,0.3,b\n", ["0", "1", "label"]),
        ("Sales\ncountry,2019,2020\nPeru,5,6\nChad,7,8\n", ["country", "2019", "2020"]),
        ("Words\n\nword,kind\ncat,noun\nrun,verb\n", ["word", "kind"]),
        ("a,,c\nx,y,z\nu,v,w\n", ["a", "column_2", "c"]),
        ("a,b\n", ["a", "b"]),
        ("city\nNew York\nLima\n", ["city"]),
        ("Weight, kg;Height, m\n1,5;2,5\n", ["Weight, kg", "Height, m"]),
    ],
)
def test_column_names(content, names):
    assert list(read_with_warnings(content)[0]) == names


CYRILLIC = "город,n\nМосква,1\n".encode("cp1251")
TWO_SHEETS = workbook(a=ROWS, b=[["x", "y"], [1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(
    "content, message, options, expected",
    [
        ("a;b\n7;1\n1,234;2\n", "'1,234' in line 3.*decimal=", {"decimal": ","}, [7, 1.234]),
        ("a;b\n7;1\n1.234;2\n", "1.234 or 1234", {"decimal": ","}, [7, 1234]),
        ("a\n01/02/2024\n", "day_first", {"day_first": True}, [pd.Timestamp(2024, 2, 1)]),
        ("5.1,3.5,x\n4.9,3.0,y\n", "Line 1 holds values", {"header_line": 0}, [5.1, 4.9]),
        ("400,450\n0.1,0.2\n", "header_line=1", {"header_line": 1}, [0.1]),
        ("Pets, all\nsize,age\n1,2\n3,4\n", "header_line=2", {"header_line": 2}, [1, 3]),
        ("Pets, all\n\nx,y\na,b\nc,d\n", "header_line=3", {"header_line": 3}, ["a", "c"]),
        (CYRILLIC, "Line 1 is not UTF-8.*encoding=", {"encoding": "cp1251"}, ["Москва"]),
        (TWO_SHEETS, r"several sheets: \['a', 'b'\]", {"sheet": "b"}, [1, 3, 5]),
    ],
    ids=range(9),
)
def test_doubt_is_an_error_that_names_the_option(content, message, options, expected):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert next(iter(read(content, **options).values())) == expected


BAD = {
    "Too many cells in line 3": "a,b\n1,2\n3,4,5\n6,7\n",
    "Too many cells in line 2": "a,b\n1,2,3\n4,5,6\n",
    "Too many cells in line 6": 'Title\na,b\n"two\nlines",2\n\nx,4,5\ny,6\nz,7\n',
    "Too many cells in line 2: it has 3": "a,b\nx,y,z\nu,v,w\n",
    "Too many cells in line 502": "a,b\n" + "1,2\n" * 500 + "1,2,3\n",
    "Too many cells in line 2: it has 4": "x,y\n1,5,2,5\n3,5,4,5\n",
    "Too few cells in line 4": "a,b,c\n1,2,3\n4,5,6\n7,8",
    "Line 2 opens a quotation": 'a,b\n1,"x\n2,y\n',
    "Line 3 opens a quotation": 'a,b\n0,w\n1,"x\n2,"y"\n3,z\n',
    "the name 'a'": "a,a \n1,2\n",
    "empty": " \n",
    "day first, but also": "a\n31/01/2024\n01/31/2024\n",
    "'2024-02-30' in line 3, which is no real date": "a\n2024-02-01\n2024-02-30\n",
    "Line 3 is not UTF-8": "a,b\nZoë,1\n".encode() + b"Jos\x81,2\n",
    "old .xls": b"\xd0\xcf\x11\xe0" + bytes(100),
    "neither text nor": bytes(range(256)),
    "JSON": '[{"a": 1, "b": 2}]',
    "damaged": workbook(s=ROWS)[:-200],
    "gzip file is damaged": gzip.compress(CLEAN.encode())[:-9],
    "Cell B2 holds a formula": workbook(s=[["a", "b"], [1, "=A2*2"]]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_cause(message):
    with pytest.raises(ValueError, match=message):
        read(BAD[message])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.csv"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    "limit, unit",
    [("BYTES", "bytes"), ("ROWS", "rows"), ("COLUMNS", "columns"), ("CELLS", "cells")],
)
@pytest.mark.parametrize("kind", ["tabs", "gzip", "workbook"])
def test_limits(monkeypatch, limit, unit, kind):
    monkeypatch.setattr(table_files, f"MAX_{limit}", 2)
    with pytest.raises(ValueError, match=f"more than 2 {unit}"):
        read(SAME[kind])


def test_a_small_file_takes_little_memory(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    read_table(tmp_path / "a.csv")  # this one imports
    tracemalloc.start()
    read_table(tmp_path / "a.csv")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5_000_000


def test_a_small_gzip_file_is_not_unpacked_past_the_limit(monkeypatch):
    monkeypatch.setattr(table_files, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="more than 1,000 bytes"):
        read(gzip.compress(b"1,2\n" * 10_000))


words = st.text('bcé ,;|"\n', max_size=6).map(lambda text: f"w{text}w")
rows = st.tuples(words, st.floats(allow_nan=False), st.integers(-(2**63), 2**63 - 1))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(rows, min_size=1, max_size=6), st.sampled_from(",\t|"), st.integers(0, 1))
def test_what_the_csv_module_writes_reads_back_exactly(table, separator, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([("a", "b", "c"), *table])
    assert read(file.getvalue()) == dict(zip("abc", map(list, zip(*table))))
