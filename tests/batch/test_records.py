"""Files as people save them."""

import gzip
import io
import json
import os
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.api.batch import records
from lockstep.api.batch.records import FileError, RecordError, read_records
from lockstep.api.batch.source import Source
from lockstep.api.batch.storage import Location, StorageError
from tests.batch import jobs

ROWS = [
    {"prompt": 'café 你好 😀 \u2028\x85 "}], [{\\', "max_tokens": 4},
    {"id": "b", "messages": [{"role": "user", "content": "a\r\nb"}]},
    {"prompt": "[", "stop": ["]"]},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"

SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "a BOM on each line": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "UTF-16 and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "Ctrl-Z": CLEAN.encode() + b"\x1a",
    "array": json.dumps(ROWS).encode(),
    "indented array in UTF-16": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "array of lines": ("[" + ",\n".join(LINES) + ",\n]").encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig")),
    "joined gzips": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
}


def read(content):
    return list(read_records(io.BytesIO(content)))


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_files_output(llm, tmp_path, form):
    assert [record.value() for record in read(SAVED[form])] == ROWS
    for name, content in (("clean", CLEAN.encode()), ("saved", SAVED[form])):
        (tmp_path / name).write_bytes(content)
        summary = jobs.run(
            llm, tmp_path / name, tmp_path / f"{name}.out", defaults={"max_tokens": 8}
        )
        assert (summary.rows, summary.failed) == (3, 0)
    assert (tmp_path / "saved.out").read_bytes() == (tmp_path / "clean.out").read_bytes()


_text = st.text('a"\\[]{},: \né', max_size=8)
_values = st.recursive(
    _text | st.integers(), lambda v: st.lists(v, max_size=2) | st.dictionaries(_text, v, max_size=2)
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    st.lists(st.dictionaries(_text, _values, max_size=3), max_size=4),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_an_array_is_read_wherever_its_pieces_are_cut(rows, indent, size):
    text = json.dumps(rows, indent=indent)
    with mock.patch.object(records, "_PIECE", size):
        found = list(records._values(io.StringIO(text)))
    assert [record.value() for record in found] == rows
    for record in found:
        assert record.text.split("\n")[0] in text.split("\n")[record.line - 1]


@pytest.mark.parametrize(
    ("content", "lines", "broken"),
    [
        (b'\n{"a": 1}\r\n\r\n{"a": }\r\n{"a": 3}', [2, 4, 5], 4),
        (b'[\n {"a": 1},\n {"a": oops},\n\n {"a":\n 3}\n]', [2, 3, 5], 3),
        (b'[oops\n{"a": 2}\n{"a": 3}\n', [1, 2, 3], 1),
        (b'{"a": 1,\n {"a": 2}\n', [1, 2], 1),
        (b'{\n{"a": 2}\n', [1, 2], 1),
    ],
)
def test_a_broken_record_costs_only_itself(content, lines, broken):
    found = read(content)
    assert [record.line for record in found] == lines
    for record in found:
        if record.line == broken:
            with pytest.raises(RecordError, match="not valid JSON"):
                record.value()
        else:
            assert "a" in record.value()


def test_a_line_past_the_limit_is_skipped_without_being_held(monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 1000)
    first, long, last = read(b'{"a": 1}\n' + b"x" * (1 << 20) + b'\n{"a": 3}')
    assert (first.value(), last.value(), last.line) == ({"a": 1}, {"a": 3}, 3)
    with pytest.raises(RecordError, match="more than 1000 characters"):
        long.value()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no rows"),
        (b"\xef\xbb\xbf\r\n", "has no rows"),
        (b"prompt,id\nhello,1\n", "no JSON objects"),
        ('{"prompt": "café"}\n'.encode("cp1252"), "first on line 1; save it as UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "starts as UTF-16"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip data is damaged or cut short"),
        (json.dumps(ROWS, indent=1).encode()[:-9], "never closed"),
        (json.dumps(ROWS).encode()[:-1], "array on line 1 is never closed"),
        (b'[\n{"a": 1}},\n{"a": 2}]', "line 2 has a '}' that closes nothing"),
        (b"PK\x03\x04....", "zip archive"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(FileError, match=cause):
        Source(Location.of(tmp_path / "in"))


def test_rows_in_another_encoding_fail_alone_with_a_warning_about_the_rest(tmp_path, caplog):
    (tmp_path / "in").write_bytes('{"prompt": "hello"}\n{"prompt": "你好"}\n'.encode("gbk"))
    assert [record.undecodable for record in Source(Location.of(tmp_path / "in"))] == [False, True]
    assert "first on line 2" in caplog.text and "other rows may be misread" in caplog.text


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "in")
    with pytest.raises(FileError, match="is a pipe"):
        Source(Location.of(tmp_path / "in"))


def test_no_row_is_used_from_an_input_that_changes_under_the_job(rows):
    source = Source(Location.of(rows))
    rows.write_bytes(rows.read_bytes().replace(b"Row 39", b"Row 93"))
    with pytest.raises(StorageError, match="changed while the job ran"):
        next(iter(source))
