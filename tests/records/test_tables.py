import csv
import io
import math
import random
import tracemalloc

import numpy as np
import pytest
from support.packs import elements, picture

import tfspeed
from tfspeed.records.sources.options import Options
from tfspeed.records.sources.source import Row
from tfspeed.records.sources.table import read_table

CLEAN = "name,weight,count\nAna,1.5,3\nBjörk,1234.25,-4\n"
ROWS = [{"name": "Ana", "weight": 1.5, "count": 3}, {"name": "Björk", "weight": 1234.25, "count": -4}]


@pytest.fixture
def read(tmp_path):
    """A table's types, rows and notes."""

    def read(content, stored_as="utf-8", name="table.CSV", **options):
        (tmp_path / name).write_bytes(content.encode(stored_as))
        source = read_table(tmp_path / name, Options(**options))
        rows = list(source.splits["train"].rows(0))
        assert len(rows) == source.splits["train"].length
        notes = [*source.notes, *(row for row in rows if not isinstance(row, Row))]
        values = [row.values for row in rows if isinstance(row, Row)]
        return [field.dtype for field in source.fields], values, [(note.code, note.name) for note in notes]

    return read


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (CLEAN, []),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace("\n", "\r").rstrip(), []),
        (CLEAN.replace(",", "\t"), []),
        (CLEAN.replace(",", "|"), []),
        (CLEAN.replace(",", ";"), []),
        (CLEAN.replace("\n", "\r\n", 1), []),
        ('"name"\t"weight"\t"count"\n"Ana"\t1.5\t3\n"Björk"\t1234.25\t-4\n', []),
        (CLEAN.replace(",", " , "), []),
        (CLEAN.replace("\n", ",,\n\n,,,,\n"), []),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), []),
        ("name;weight;count\nAna;1,5;3\nBjörk;1.234,25;\u22124\n", []),
        (CLEAN.replace("1234.25", '"1,234.25"'), []),
        ("".join(f",{line}\n" for line in CLEAN.splitlines()), []),
        ("Weights\n\n" + CLEAN, [("title", "line 1")]),
        ("Weights,,\nExported,2024,\n" + CLEAN, [("title", "line 1"), ("title", "line 2")]),
        ("Weights, by name\n" + CLEAN.replace(",", ";"), [("title", "line 1")]),
        (CLEAN.replace("Björk", "name,weight,count\nBjörk"), [("repeated-header", "line 3")]),
        (CLEAN.replace("Ana", ",kg,\nAna"), [("units", "line 2")]),
        (CLEAN.replace("Ana", ",kg,pieces\nAna"), [("units", "line 2")]),
        (CLEAN.replace("Ana", ",-,-\nAna"), [("units", "line 2")]),
        (CLEAN + "Total,1235.75,-1\nSource: our scales\n", [("footer", "line 4"), ("footer", "line 5")]),
        (CLEAN + "sum,1235.75,-1\n", [("footer", "line 4")]),
        (CLEAN + "\nWeighed on Monday,,\n", [("footer", "line 5")]),
        (CLEAN + "Source: scales, ours\n", [("footer", "line 4")]),
        ("```csv\n" + CLEAN + "```\n", [("title", "line 1"), ("footer", "line 5")]),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text, notes):
    assert read(text) == (["string", "float32", "int64"], ROWS, notes)


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        ("1700000000.125 2", "float64", [1700000000.125, 2]),
        ("1e-60 2", "float64", [1e-60, 2]),
        ("01234 56789", "string", ["01234", "56789"]),
        ("9007199254740993 1", "int64", [9007199254740993, 1]),
        ("99999999999999999999 1", "string", ["99999999999999999999", "1"]),
        ("16777217 NA", "float64", [16777217, math.nan]),
        ("#DIV/0! 2", "float32", [math.nan, 2]),
        ("TRUE false", "bool", [True, False]),
        ("NA DE", "string", ["NA", "DE"]),
        ("1.234 5.678", "float32", [1.234, 5.678]),
        ("1700010000.0 2", "float64", [1700010000, 2]),
        ("17e8 2.5", "float64", [1700000000, 2.5]),
        ("1700010000 NA", "float64", [1700010000, math.nan]),
        ("0.1234567 2", "float64", [0.1234567, 2]),
        ("1.000000000000000056e-01 2", "float64", [0.1, 2]),
        ("1e5 -Infinity", "float32", [1e5, -math.inf]),
        ("12E345 1.5", "string", ["12E345", "1.5"]),
        ("1e-400 1.5", "string", ["1e-400", "1.5"]),
        ("12E3 4567", "string", ["12E3", "4567"]),
        ("007 8", "string", ["007", "8"]),
        ("192.168.100.200 172.116.100.101", "string", ["192.168.100.200", "172.116.100.101"]),
        ("18446744073709551616 1", "string", ["18446744073709551616", "1"]),
        ("9007199254740993 NA", "string", ["9007199254740993", "NA"]),
        ("9007199254740993 0.5", "string", ["9007199254740993", "0.5"]),
        ("31.01.2024 1/2/2024", "string", ["31.01.2024", "1/2/2024"]),
    ],
)
def test_a_column_gets_a_type_that_loses_nothing(read, cells, dtype, values):
    types, rows, _ = read("n,value\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    assert (types[1], [row["value"] for row in rows]) == (dtype, values)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.tab", "t.txt", "t.data", "t", "[a]*'?.csv"])
def test_a_table_may_have_any_of_its_extensions(read, name):
    assert read(CLEAN, name=name)[1] == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('a,b\n"3,5",1.250\n', [(3.5, 1.25)]),
        ("a;b\n3.5;1.250\n", [(3.5, 1.25)]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", [(1.5, 2.5), (3.5, 4.5)]),
        ("a\tb\nx,y,z\t1\nx,y\t2\n", [("x,y,z", 1), ("x,y", 2)]),
        ('a\tb\n"one\t1\ntwo\t2\nthree"\t3\n', [('"one', 1), ("two", 2), ('three"', 3)]),
        ('a\tb\n"one\t1\ntwo\t2\n', [('"one', 1), ("two", 2)]),
        ('a\tb\n"Hi" I said\t1\n5" nail\t2\n', [('"Hi" I said', 1), ('5" nail', 2)]),
        ('a\tb\tc\n"open\tshut"\t1\nx\ty\t2\n', [('"open', 'shut"', 1), ("x", "y", 2)]),
        ('a\tb\n"two\nlines"\t1\n"5"" nail"\t2\n', [("two\nlines", 1), ('5" nail', 2)]),
        ('a,b\n"one, two\nthree",1\n" x ",2\n', [("one, two\nthree", 1), (" x ", 2)]),
        ("a,b\nmin,2\nmax,5\nsum,9\n", [("min", 2), ("max", 5), ("sum", 9)]),
        ("a,b\ncat,chat\nTotal,entier\n", [("cat", "chat"), ("Total", "entier")]),
        ("a,b,c\nAl,x,y\nBo,,\nMary Ann,,\n", [("Al", "x", "y"), ("Bo", "", ""), ("Mary Ann", "", "")]),
        ("id,n\nA1,NA\n2,3\n4,5\n", [("A1", math.nan), ("2", 3), ("4", 5)]),
        ('a\n1\n""\n\n3\n', [(1,), (math.nan,), (3,)]),
        (",0,1\n0,5,6\n1,7,8\n", [(0, 5, 6), (1, 7, 8)]),
        ("0,1,2\n0.5,1.5,2\n", [(0.5, 1.5, 2)]),
        ("a,b\n#x,1\ny,2\n#z,3\n", [("#x", 1), ("y", 2), ("#z", 3)]),
        ("word\nsum\nword\ntotal\n", [("sum",), ("word",), ("total",)]),
        ("id,name\n007,\n8,x\n9,y\n", [("007", ""), ("8", "x"), ("9", "y")]),
    ],
)
def test_no_row_is_lost_and_no_value_changed(read, text, rows):
    assert [tuple(row.values()) for row in read(text)[1]] == rows


@pytest.mark.parametrize(
    ("cell", "dtype", "value"),
    [("1700010000.0", "float64", 1700010000), ("007", "string", "007"), ('"x', "string", '"x')],
)
def test_an_odd_value_counts_however_late_it_comes(read, cell, dtype, value):
    types, rows, _ = read("a\tb\n" + "1\t2\n" * 20_000 + f"{cell}\t2\n1\t2\n")
    assert (types[0], rows[-2]["a"], len(rows)) == (dtype, value, 20_002)


def test_memory_does_not_grow_with_the_table(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{n:x>2000},1\n" for n in range(3000)))
    tracemalloc.start()
    count = sum(1 for _ in read_table(path, Options(), block_cells=200).splits["train"].rows(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000
    assert peak < 5e6 < path.stat().st_size


def random_column(rng, rows):
    """Values of one kind. The last is an extreme, or one that shows its kind."""
    kinds = [
        (lambda: rng.randrange(-999, 999), [2**63 - 1, -(2**63), 2**24 + 1]),
        (lambda: round(rng.uniform(-99, 99), 2), [0.5, 1700010000.0, 5e-324, 1.7976931348623157e308, 1e22]),
        (lambda: rng.uniform(-1, 1) * 10.0 ** rng.randrange(-40, 40), [0.1, math.inf]),
        (lambda: rng.random() < 0.5, [True]),
        (lambda: str(rng.randrange(9999)), ["007", "12E345", "12E3", "9" * 25]),
        (lambda: "".join(rng.choices("ab é犬,;|\t\"'\n\\#", k=rng.randrange(5))).join("xy"), ["sum"]),
    ]
    usual, odd = rng.choice(kinds)
    return [*(usual() for _ in range(rows - 1)), rng.choice(odd)]


def test_any_table_that_a_program_writes_comes_back_as_it_was(read):
    refused = 0
    for seed in range(300):
        rng = random.Random(seed)
        count, separator = rng.randrange(2, 12), rng.choice(",;|\t")
        columns = {"n": list(range(count))} | {c: random_column(rng, count) for c in "abc"[: seed % 3 + 1]}
        quoting, ending = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
        writer = csv.writer(
            text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=ending
        )
        writer.writerows([columns, *zip(*columns.values(), strict=True)])
        encoding = rng.choice(["utf-8", "utf-8-sig"])
        try:
            types, rows, _ = read(text.getvalue(), encoding)
        except ValueError:
            refused += 1
            types, rows, _ = read(text.getvalue(), encoding, separator=separator, quotes="cells")
        for dtype, (name, values) in zip(types, columns.items(), strict=True):
            found = [row[name] for row in rows]
            if dtype == "float32":
                found = [float(str(np.float32(value))) for value in found]
            assert found == values, seed
            assert list(map(type, found)) == list(map(type, values)), seed
    assert refused < 10


def test_columns_can_be_kept_as_text(read):
    assert read('a,b\n1.10,"1,234"\n', text=("A", "b"))[1] == [{"a": "1.10", "b": "1,234"}]


def test_what_changes_a_type_is_noted(read):
    assert read("pi\n3.14159265358979323846\n")[2] == [("rounded", "column pi")]
    notes = read("a,b\n1,1\n2,\nthree,3\n4,4\n")[2]
    assert notes == [("numbers-as-text", "column a"), ("missing-values", "column b")]


@pytest.mark.parametrize(
    ("text", "message", "options", "rows"),
    [
        ("a;b\nx;1.234\n", "line 2: '1.234' in b could be 1.234 or 1234", {"decimal": ","}, [("x", 1234)]),
        ('a,b\nx,"1,234"\n', "--decimal", {"decimal": "."}, [("x", 1234)]),
        ("x,1\ny,2\n", "looks like data", {"columns": ("a", "b")}, [("x", 1), ("y", 2)]),
        ("x,NA\ny,2\n", "looks like data", {"columns": ("a", "b")}, [("x", math.nan), ("y", 2)]),
        ("1.png,x\n2.png,y\n", "looks like data", {"columns": ("a", "b")}, [("1.png", "x"), ("2.png", "y")]),
        ("ham,a\nham,b\nham,c\n", "looks like data", {"columns": ("y", "x")}, [("ham", c) for c in "abc"]),
        ("a,2024\nx,1\n", "--header 1", {"header": 1}, [("x", 1)]),
        ("By,me\na,b\nx,1\ny,2\n", "--header 1 or --header 2", {"header": 2}, [("x", 1), ("y", 2)]),
        ("a;b\n3,5;1.250\n", "could be 1.25 or 1250", {"decimal": ","}, [(3.5, 1250)]),
        ('a,b\n1.5,"1,250"\n', "--decimal", {"decimal": "."}, [(1.5, 1250)]),
        ("0,1,2\n0,1,2\n", "--header 1", {"header": 1}, [(0, 1, 2)]),
        ("007,x\n8,y\n", "looks like data", {"columns": ("a", "b")}, [("007", "x"), ("8", "y")]),
        ("a;b,c\nx;y,z\n", "--separator ';' or --separator ','", {"separator": ","}, [("x;y", "z")]),
        ('a\tb\n"x"\t1\ny\t2\n', "line 2: .*--quotes", {"quotes": "text"}, [('"x"', 1), ("y", 2)]),
        ('a,b\n"x,1\ny",2\n', "--quotes cells", {"quotes": "cells"}, [("x,1\ny", 2)]),
        ('a,b\n"x,1\ny,2\n', "--quotes text", {"quotes": "text"}, [('"x', 1), ("y", 2)]),
        (
            "a,b\nx,4\ny,5\nsum,9\n",
            "--lines 2-4 to pack",
            {"lines": (2, 4)},
            [("x", 4), ("y", 5), ("sum", 9)],
        ),
        ("a,b\nx,4\ny,5\nTotal,7\n", "--lines 2-3 to leave", {"lines": (2, 3)}, [("x", 4), ("y", 5)]),
        ("a,b\nx,4\nRe: it,\n", "line 3", {"lines": (2, None)}, [("x", 4), ("Re: it", math.nan)]),
        ("text\nhi, you\nso, no\n", "--separator tab", {"separator": "\t"}, [("hi, you",), ("so, no",)]),
        ("a,b\nx,4\nvan der Berg,\n", "line 3", {"lines": (2, None)}, [("x", 4), ("van der Berg", math.nan)]),
    ],
)
def test_an_ambiguous_table_is_refused_until_an_option_settles_it(read, text, message, options, rows):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert [tuple(row.values()) for row in read(text, **options)[1]] == rows


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_has_to_be_named(read, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(CLEAN, encoding)
    assert read(CLEAN, encoding, encoding=encoding)[1] == ROWS


def test_text_with_zero_bytes_is_not_taken_for_utf_8(read):
    with pytest.raises(ValueError, match="--encoding"):
        read("a,b\nx,y\n", "utf-16-le")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("a,b\n", "a header and no rows"),
        ("a,a\n1,2\n", "2 columns are called 'a'"),
        (CLEAN + "Li, Wei,2.5,1\n", "line 4: '1' lies outside"),
        (CLEAN + '"Li,2.5,1\nMo,1,1\n', "line 4: a quote is not closed"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_numbers_come_back_from_the_pack_as_they_were_written(tmp_path):
    (tmp_path / "t.csv").write_text("time id n\n1700010000.0 12E345 9007199254740993\nsum 9 9\n")
    with pytest.warns(UserWarning, match="1 left out"):
        tfspeed.pack(tmp_path / "t.csv", tmp_path / "pack", separator=" ", lines=(2, 2))
    [row] = elements(tmp_path / "pack")
    assert (float(row["time"]), row["id"], int(row["n"])) == (1700010000, b"12E345", 9007199254740993)


def test_a_pack_that_lacks_rows_of_its_table_does_not_pass_for_it(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\nmin,2\nsum,9\n")
    tfspeed.pack(tmp_path / "t.csv", tmp_path / "pack")
    manifest = tmp_path / "pack" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"examples": 2', '"examples": 1'))
    with pytest.raises(ValueError, match=r"the source has 2\. Replace it with --overwrite"):
        tfspeed.pack(tmp_path / "t.csv", tmp_path / "pack")


def test_a_table_comes_back_as_inputs_and_label(tmp_path):
    (tmp_path / "table.csv").write_text(CLEAN, encoding="utf-8")
    tfspeed.pack(tmp_path / "table.csv", tmp_path / "pack", label="NAME", shuffle=False)
    assert elements(tmp_path / "pack") == [
        ({"weight": 1.5, "count": 3}, 0),
        ({"weight": 1234.25, "count": -4}, 1),
    ]
    assert tfspeed.load(tmp_path / "pack").class_names == ["Ana", "Björk"]


@pytest.mark.parametrize(
    ("name", "is_mask"),
    [("Label", True), ("segmentationMap", True), ("annotation_path", True), ("masked_image", False)],
)
def test_a_column_of_masks_is_known_by_its_name(tmp_path, name, is_mask):
    picture(tmp_path / "a.png", 1, mode="P")
    (tmp_path / "list.csv").write_text(f"image,{name}\na.png,a.png\n")
    fields = read_table(tmp_path / "list.csv", Options()).fields
    assert [field.is_mask for field in fields] == [False, is_mask]
