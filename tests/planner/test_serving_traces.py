import json

import pytest

from waferscale import InputError
from waferscale.planner.serving import traces
from waferscale.planner.serving.traces import read_trace

OWN = "time,input_tokens,output_tokens\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "trace").write_text(text, encoding=encoding, newline="")
        return read_trace(path)[0]

    return read


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def dated(*times):
    return OWN + "".join(f'"{time}",{a},{b}\n' for time, (a, b) in zip(times, [(1200, 7), (30, 0)], strict=True))


SAME = {
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 23:59:59.2500000,1200,7\n2023-11-17 00:00:00.7500000,30,0\n",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,GPT-4,1200,7,1207,API log\n6.5,GPT-4,30,0,30,API log\n",
    "mooncake": lines(
        *({"timestamp": t, "input_length": a, "output_length": b} for t, a, b in [(0, 1200, 7), (1500, 30, 0)])
    ),
    "own json": "\n" + lines({"Time": 2, "Input": 1200, "Output": 7}, {"Output": "0", "Input": 30.0, "Time": 3.5}),
    "milliseconds": "Time (ms)\tPrompt tokens\tCompletion tokens\n0\t1200\t7\n1500\t30\t0\n",
    "unix milliseconds": OWN + "1700000000000,1200,7\n1700000001500,30,0\n",
    "semicolons": "sep=;\r\nTIME;INPUT TOKENS;OUTPUT TOKENS\r\n0,25;1200;7\r\n1,75;30;0\r\n",
    "title and gaps": 'Load test, "May",,\n,,\n\n,time,input,output,\n,1,"1,200",7,\n,,,,\n\n,2.5, 30 ,0,\n',
    "unsorted": OWN + "2.5,30,0\n1,1200,7\n",
    "date beside time": "Date,Time,In put,Output\n2024-05-31,23:59:59,1200,7\n2024-06-01,0:00:00.5,30,0\n",
    "american": dated("5/31/2024 11:59:59 PM", "6/1/2024 12:00:00.5 AM"),
    "german": dated("31.05.2024 23:59:59", "01.06.2024 00:00:00,5"),
    "one day in either order": dated("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
    "month names": dated("May 31, 2024 23:59:59", "Jun 1, 2024 00:00:00.5"),
    "zones": dated("2024-05-31T12:00:00+02:00", "2024-05-31T10:00:01.500Z"),
    "times of day": dated("9:00:00", "09:00:01.5"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_every_spelling_gives_the_same_requests(read, text):
    traffic = read(text)
    assert traffic.arrival_s == pytest.approx([0, 1.5])
    assert (traffic.prompt_len.tolist(), traffic.output_len.tolist(), traffic.blocks) == ([1200, 30], [7, 0], None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spreadsheets_encodings_are_read(read, encoding):
    assert read(SAME["azure"], encoding).prompt_len.tolist() == [1200, 30]


def test_prefixes_come_as_hashes_or_as_counts(read):
    late, early = ({"timestamp": t, "input_length": 600, "output_length": 1, "hash_ids": [0, t]} for t in (9, 2))
    assert list(map(list, read(lines(late, early)).blocks)) == [[0, 2], [0, 9]]
    assert read("time,input,output,cached_tokens\n0,10,1,4\n1,10,1,\n2,10,1,10\n").prefix_len.tolist() == [4, 0, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + OWN + "0,1,1\n\n1,many,1\n", "line 6: input tokens: 'many'"),
        (OWN + "0,1,-4\n", "line 2: output tokens: '-4' is too small"),
        (OWN + "0,1.200,4\n", "line 2: input tokens: '1.200' is ambiguous"),
        (OWN + "0,1,200,4\n", "line 2: it has 4 cells, and the header has 3"),
        (OWN + "0,1,1\n1,1\n", "line 3: it has 2 cells"),
        (OWN + '0,1,1\n"1,1,1\n2,1,1\n', "line 3: unexpected end of data"),
        (OWN + "0,1,1\nnan,1,1\n", "line 3: the time 'nan' is neither"),
        (OWN + "0,1,1\nTotal,1,1\n", "line 3: the time 'Total'"),
        (OWN + "45246.76,1,1\n45246.77,1,1\n", "count of days"),
        (OWN.replace(",", ";") + "1,250;1;1\n", "line 2: the time '1,250' is ambiguous"),
        (dated("01/02/2024 10:00:00", "02/02/2024 10:00:00"), "line 3: .* the day or the month"),
        (dated("2024-02-01 10:00:00", "2024-02-30 10:00:00"), "line 3: .* has no date like"),
        (dated("15:46.7", "15:51.0"), "line 2: .* hours, minutes and seconds"),
        (dated("11/16/2023 18:15", "11/16/2023 18:15"), "line 2: .* hours, minutes and seconds"),
        (dated("23:59:59", "00:00:01"), "line 3: .* next day"),
        (OWN, "no requests"),
        ("when,input,output\n0,1,1\n", "no column or key is named for the time"),
        ("time,input,prompt_len,output\n0,1,1,1\n", "both 'input' and 'prompt_len'"),
        ("time,input,output,cached tokens\n0,1,1,2\n", "line 2: its 2 cached tokens"),
        (lines({"time": 0, "input": 1, "output": 1}, {"time": 1, "input": 1}), "line 2: .* the output tokens"),
        (lines({"time": 0, "input": 1, "output": 1}, {"time_ms": 1, "input": 1, "output": 1}), "line 2: the time has"),
        (lines({"time": 0, "input": 1, "output": 1}) + '\n{"time": 1,', "line 2: in JSON Lines"),
        (lines([{"time": 0, "input": 1, "output": 1}]), "line 1: in JSON Lines"),
        (lines({"time": 0, "input": 32, "output": 1, "hash_ids": [1, 2]}), "line 1: 2 hashes are too many"),
        (lines({"time": 0, "input": 32, "output": 1, "hash_ids": 5}), "line 1: the block hashes"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_trace_has_a_stated_limit(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 1)
    with pytest.raises(InputError, match="the limit is 1 requests"):
        read(SAME["azure"])
