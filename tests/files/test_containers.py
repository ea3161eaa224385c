"""Compression, workbooks and the shapes of JSON."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.errors import DtsError
from dts_stream.formats.files import packing
from dts_stream.formats.files.records import read_json
from tests.files.support import csv, table, times

FRAME = table(60, share=np.arange(60) % 7 / 8 + 1)
TEXT = csv(FRAME).encode()
COLUMNS = FRAME.astype({"time": str}).to_dict("list")
RECORDS = FRAME.astype({"time": str}).to_dict("records")


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


ROWS = [list(FRAME), *FRAME.to_numpy(object).tolist()]
SPLIT = [["Date", "Time", *ROWS[0][1:]], *([t.date(), t.time(), *rest] for t, *rest in ROWS[1:])]
SAME = {
    "a.csv.gz": gzip.compress(TEXT),
    "a.CSV.BZ2": bz2.compress(TEXT),
    "a.csv.xz": lzma.compress(TEXT),
    "a.csv.zst": pa.compress(TEXT, "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(TEXT, "lz4", asbytes=True),
    "a.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "a.zip": zipped(**{"out/a.csv": TEXT, "__MACOSX/out/._a.csv": b"\0"}),
    "a.parquet.zip": zipped(**{"a.parquet": FRAME.to_parquet()}),
    "a.xlsx": workbook(notes=[["Made", "2025-06-01"], ["Version", 2]], data=ROWS),
    "a.xlsm": workbook(data=[["Pump house"], [], *SPLIT, ["Total", 1, 2]]),
    "a.json": json.dumps({"site": {"unit": "°C", "values": RECORDS}}, indent=1),
    "a.jsonl": json.dumps({"tags": ["x", "y"], "results": [{"data": RECORDS}]}),
    "a.txt": json.dumps({"units": {"temp": "°C"}, "hourly": COLUMNS}),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_reads_the_same_in_any_container(read, name):
    data = read(SAME[name], name)
    assert (data.grid.keys, list(times(data))) == (["a"], list(FRAME["time"]))
    np.testing.assert_array_equal(data.grid.values, FRAME[["temp", "share"]])


REFUSED = {
    "cannot be unpacked as .gz": ("a.csv.gz", SAME["a.csv.gz"][:-30]),
    "cannot be unpacked as .zst": ("a.csv.zst", TEXT),
    "cannot be unpacked as .zip": ("a.zip", TEXT),
    "holds 'a', 'b'": ("a.zip", zipped(a=TEXT, b=TEXT)),
    "a.tar is an archive": ("a.tar.gz", SAME["a.csv.gz"]),
    "as a workbook": ("a.xlsx", TEXT),
    "--sheet": ("a.xlsx", workbook(may=ROWS, june=ROWS[:9])),
    "cell XFD61": ("a.xlsx", workbook(data=[*ROWS[:-1], {"XFD": "x"}])),
    "tables 'in', 'out'": ("a.json", json.dumps({"in": RECORDS, "out": RECORDS})),
    "have no names": ("a.json", json.dumps({"values": [[1, 2], [3, 4]]})),
    "line 3 is not JSON": ("a.json", '{\n"a": [\n}'),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_named(read, cause, monkeypatch):
    monkeypatch.setattr("dts_stream.formats.files.workbooks._MAX_CELLS", 10_000)
    name, content = REFUSED[cause]
    with pytest.raises(DtsError, match=cause):
        read(content, name)


def test_a_sheet_can_be_chosen(read):
    name, content = REFUSED["--sheet"]
    assert len(read(content, name, sheet="june").grid.step) == 8
    with pytest.raises(DtsError, match="sheets are 'Sheet', 'may', 'june'"):
        read(content, name, sheet="July")
    with pytest.raises(DtsError, match="no workbook"):
        read(TEXT, sheet="june")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.zst", "a.zip", "a.xlsx"])
def test_a_file_that_unpacks_past_the_limit_is_refused(read, name, monkeypatch):
    monkeypatch.setattr(packing, "MAX_UNPACKED_BYTES", len(TEXT) - 1)
    with pytest.raises(DtsError, match="unpacks to more than"):
        read(SAME[name], name)


def test_a_path_of_the_config_reaches_into_lists(read):
    lines = [json.dumps({"time": r["time"], "m": {"v": [0, r["temp"]]}}) for r in RECORDS]
    data = read("\n".join(lines), "a.jsonl", settings={"fields": {"temp": "m.v.1"}})
    np.testing.assert_array_equal(data.grid.values, FRAME[["temp"]])


@given(
    st.recursive(
        st.none() | st.integers(-9, 9) | st.text("a.", max_size=2),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text("a.", max_size=2), inner)
        ),
        max_leaves=12,
    ),
    st.sampled_from([None, 1]),
)
def test_any_json_gives_a_table_or_a_cause(document, indent):
    try:
        assert isinstance(read_json(json.dumps(document, indent=indent), ["a.0"]), pd.DataFrame)
    except DtsError as error:
        assert "is not JSON" not in str(error)
