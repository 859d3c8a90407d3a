import csv
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from waferscale import InputError, WaferscaleError, plan, sweep
from waferscale.planner.sweep import rows as sweep_rows

GRID = {"model": "llama-3.1-8b", "hw": "h100", "devices": 1, "vary": ["context=1k,64k", "batch=1,4,64"], "jobs": 1}


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_rows_are_what_plan_says_or_give_a_reason():
    rows = sweep("toy", vary={"hw": ["wse3", "h100"], "mesh": ["2x2", "8x8"]}, devices=1, context=64, jobs=2).rows
    assert [(row["hardware"], row["mesh"], row["fits"]) for row in rows] == [
        ("wse3", "2x2", False),
        ("wse3", "8x8", True),
        ("h100", None, True),
        ("h100", None, True),
    ]
    assert rows[0]["reason"] == "total_sram" and "SRAM" in rows[0]["message"]
    assert rows[1]["tokens_per_s"] == pytest.approx(plan("toy", mesh="8x8", context=64).tokens_per_s, rel=1e-5)


def test_options_that_clash_at_one_point_make_a_row():
    rows = sweep("gpt2", hw="h100", vary=["context=64,256", "prompt-len=32,128"], jobs=1).rows
    assert [row["reason"] for row in rows] == [None, "bad_options", None, None]
    assert (rows[1]["context"], rows[1]["prompt_len"]) == (64, 128)


def test_any_option_is_an_axis_with_a_column():
    rows = sweep("gpt2", hw="h100", vary="usd-per-hour=1,2", jobs=1).rows
    assert [row["usd_per_hour"] for row in rows] == [1, 2]
    rows = sweep("gpt2", hw="h100", set=["n_head=6"], vary="set=n_layer=2,n_layer=4", jobs=1).rows
    assert rows[1]["set"] == "n_head=6 n_layer=4" and rows[0]["ms_per_token"] < rows[1]["ms_per_token"]


@pytest.mark.parametrize("name", ["grid.csv", "grid.jsonl"])
def test_an_interrupted_sweep_resumes_past_a_torn_row(tmp_path, name):
    def interrupt(task, done):
        if done > 0.6:
            raise KeyboardInterrupt

    whole, path = tmp_path / f"whole-{name}", tmp_path / name
    sweep(**GRID, out=whole)
    with pytest.raises(KeyboardInterrupt):
        sweep(**GRID, out=path, on_progress=interrupt)
    path.write_bytes(path.read_bytes()[:-5])
    result = sweep(**GRID, out=path)
    assert (result.resumed, result.warnings) == (3, ()) and path.read_bytes() == whole.read_bytes()


def test_a_killed_sweep_keeps_its_rows(tmp_path):
    path, batches = tmp_path / "grid.csv", ",".join(map(str, range(1, 41)))
    words = ["sweep", "gpt2", "--hw", "h100", "--vary", f"batch={batches}", "--jobs", "2", "--out", str(path)]
    with subprocess.Popen([sys.executable, "-c", "from waferscale.cli import main; main()", *words]) as process:
        while process.poll() is None and (not path.exists() or path.read_text().count("\n") < 4):
            time.sleep(0.002)
        process.kill()
    result = sweep("gpt2", hw="h100", vary=f"batch={batches}", out=path, jobs=1)
    assert result.resumed >= 3 and [int(row["users"]) for row in table(path)] == list(range(1, 41))


def test_a_file_that_a_spreadsheet_saved_is_worked_out_again_and_kept(tmp_path):
    path = tmp_path / "grid.csv"
    sweep(**{**GRID, "vary": ["context=1k", "batch=1,4,64"]}, out=path)
    rows = table(path)
    for row in rows:
        row |= {key: row[key].replace(".", ",") for key, kind in sweep_rows.ANSWERED.items() if kind is float}
        row |= {"fits": row["fits"].upper(), "users": row["users"] + ",0", "my notes": "keep"}
    rows[1]["tokens_per_s"] = "999"
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        file.write("My sweep\r\n\r\n")
        writer = csv.DictWriter(file, list(rows[0])[::-1], delimiter=";")
        writer.writeheader()
        writer.writerows([*rows[::-1], {"model": "Total", "format": 3}])
    saved = path.read_bytes()
    with pytest.raises(InputError, match="another sweep"):
        sweep(**GRID, dtype="fp8", out=path)
    result = sweep(**GRID, out=path)
    assert result.resumed == 0 and result.rows == sweep(**GRID).rows
    assert (tmp_path / "grid.csv.bak").read_bytes() == saved and "grid.csv.bak" in result.warnings[0]


def test_other_files_are_left_alone(tmp_path, monkeypatch):
    path, gpu = tmp_path / "grid.csv", tmp_path / "gpu.toml"

    def refused(words, **changes):
        before = path.read_bytes()
        with pytest.raises(InputError, match=words):
            sweep(**{**GRID, "hw": gpu, **changes}, out=path)
        assert path.read_bytes() == before

    gpu.write_text('format = 1\nkind = "gpu"\nbase = "h100"\n')
    path.write_text("name,age\nAda,36\n")
    refused("not a sweep's file")
    path.unlink()
    sweep(**{**GRID, "hw": gpu}, out=path)
    refused("another sweep", dtype="fp8")
    gpu.write_text(gpu.read_text() + "usd_per_hour = 1\n")
    refused("another sweep")
    monkeypatch.setattr(sweep_rows, "_MADE_BY", "waferscale 0.0.9")
    refused("newer than this")


@pytest.mark.parametrize("name", ["sweep_format_1.csv", "sweep_format_1.jsonl"])
def test_an_earlier_releases_rows_are_worked_out_again_and_kept(tmp_path, name):
    old, path = Path(__file__).with_name(name).read_bytes(), tmp_path / name
    path.write_bytes(old)
    result = sweep(**GRID, out=path)
    assert result.resumed == 0 and result.rows == sweep(**GRID).rows
    assert "earlier release wrote 6 rows" in result.warnings[0] and Path(f"{path}.bak").read_bytes() == old
    assert sweep(**GRID, out=path).resumed == 6


def test_a_second_sweep_on_one_file_is_refused(tmp_path):
    def intrude(task, done):
        with pytest.raises(InputError, match="Another sweep is writing"):
            sweep(**GRID, dtype="fp8", out=tmp_path / "grid.csv")

    assert len(sweep(**GRID, out=tmp_path / "grid.csv", on_progress=intrude).rows) == len(table(tmp_path / "grid.csv"))
    assert [path.name for path in tmp_path.iterdir()] == ["grid.csv"]


def test_a_file_that_cannot_grow_is_named(tmp_path):
    limited = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700)); import waferscale.cli as c; c.main()"
    )
    words = [
        "sweep",
        "gpt2",
        "--hw",
        "h100",
        "--vary",
        "batch=1,2,3,4",
        "--jobs",
        "1",
        "--out",
        str(tmp_path / "a.csv"),
    ]
    done = subprocess.run([sys.executable, "-Bc", limited, *words], capture_output=True, text=True)
    assert done.returncode == 1 and "a.csv: File too large" in done.stderr


def test_names_are_never_formulas(tmp_path):
    gpu, path = tmp_path / "gpu.toml", tmp_path / "grid.csv"
    gpu.write_text('format = 1\nkind = "gpu"\nbase = "h100"\nname = "=1+1"\n')
    sweep(**{**GRID, "hw": gpu}, out=path)
    assert {row["hardware"] for row in table(path)} == {"'=1+1"}
    again = sweep(**{**GRID, "hw": gpu}, out=path)
    assert again.resumed == 6 and again.rows[0]["hardware"] == "=1+1"


def test_json_lines_hold_typed_values_and_a_version(tmp_path):
    result = sweep(**GRID, out=tmp_path / "grid.jsonl")
    rows = tuple(map(json.loads, (tmp_path / "grid.jsonl").read_text().splitlines()))
    assert rows == result.rows and rows[0]["format"] == 1 and rows[-1]["fits"] is False


def test_a_dask_cluster_gives_the_same_rows():
    distributed = pytest.importorskip("distributed")
    grid = {"model": "toy", "vary": ["hw=teach,h100", "batch=1,2"], "context": 32, "wafers": 1}
    cluster = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster |= {"processes": False, "protocol": "tcp://"}
    quickly = pytest.importorskip("dask").config.set({"distributed.comm.timeouts.connect": "2s"})
    with quickly, distributed.LocalCluster(**cluster) as local:
        assert sweep(**grid, scheduler=local.scheduler_address).rows == sweep(**grid, jobs=1).rows

        def lose(task, done):
            local.scheduler.loop.add_callback(local.scheduler.close)

        with pytest.raises(WaferscaleError, match="was lost"):
            sweep(
                "gpt2",
                hw="h100",
                vary={"batch": range(1, 100)},
                scheduler=local.scheduler_address,
                on_progress=lose,
            )


def test_a_cluster_with_no_workers_is_given_up_after_a_stated_wait(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("waferscale.common.cluster._FIRST_WORKER_SECONDS", 0.1)
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local,
        pytest.raises(WaferscaleError, match=r"no workers for 0\.1 s"),
    ):
        sweep("gpt2", hw="h100", vary="batch=1,2", scheduler=local.scheduler_address)


def test_a_scheduler_that_does_not_answer_is_bad_input(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("waferscale.common.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf, pytest.raises(InputError, match="no Dask scheduler"):
        deaf.bind(("127.0.0.1", 0))
        sweep("gpt2", hw="h100", vary="batch=1", scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vary": "contex=1k"}, "Did you mean 'context'"),
        ({"vary": "context"}, "context=1k,2k"),
        ({"vary": "context=2,048"}, "thousands"),
        ({"vary": "dtype=fp8,fp9"}, "fp9"),
        ({"model": None, "vary": "model=gpt2,gtp2"}, "gtp2"),
        ({"hw": None, "vary": ["hw=h100,teach", "sram=48KiB,big"]}, "big"),
        ({"vary": []}, "at least one"),
        ({"vary": {"batch": range(1, 1000), "context": range(2, 1000)}}, "limit"),
        ({"model": None}, "MODEL"),
        ({"out": "grid.xlsx"}, ".csv"),
        ({"scheduler": ""}, "--jobs"),
        ({"vary": "simulate=maybe"}, "maybe"),
        ({"batch": 8}, "--batch and --vary batch both"),
        ({"vary": "wafers=1,2"}, "--devices and --vary devices both"),
        ({"vary": "model=gpt2,toy"}, "MODEL and --vary model both"),
        ({"set": {"vocab_size": 9}, "vary": "set=vocab_size=8,vocab_size=7"}, "--set and --vary set both"),
        ({"hw_set": "reserve=1GB", "vary": "reserve=2GB,3GB"}, "--hw-set reserve and --vary hw_reserve both"),
        ({"price": 3e4, "vary": "hw_usd_per_hour=1,2"}, "--price would override"),
        ({"hw": "teach", "clock": "1GHz", "vary": "hw_clock=1GHz,2GHz"}, "--clock would override"),
        ({"hw": "teach", "hw_set": "clock=1GHz", "vary": "clock=1GHz,2GHz"}, "--clock would override"),
    ],
)
def test_bad_grids_are_refused_before_any_work(changes, words):
    with pytest.raises(InputError, match=words):
        sweep(**{**GRID, **changes})


@pytest.mark.parametrize(("axis", "on"), [("draft_head=Yes,false", True), ("draft=llama-3.2-1b,none", "llama-3.2-1b")])
def test_an_axis_turns_a_draft_off_with_its_settings(axis, on):
    asked = {"model": "llama-3.1-8b", "hw": "h100"}
    rows = sweep(**asked, vary=axis, acceptance=0.7, jobs=1).rows
    plans = plan(**asked, **{axis.partition("=")[0]: on}, acceptance=0.7), plan(**asked)
    assert [row["tokens_per_s"] for row in rows] == pytest.approx([each.tokens_per_s for each in plans], rel=1e-5)


def test_changes_that_are_given_and_varied_add_up():
    row = sweep("gpt2", hw="h100", set={"n_layer": 2}, vary="set=vocab_size=100", jobs=1).rows[0]
    both = plan("gpt2", hw="h100", set={"n_layer": 2, "vocab_size": 100})
    assert row["tokens_per_s"] == pytest.approx(both.tokens_per_s, rel=1e-5)


def test_an_axis_that_changes_nothing_gets_a_warning():
    result = sweep("gpt2", hw="h100", vary=["batch=1,2", "network_latency=1us,9us", "context=64,128"], jobs=1)
    assert result.warnings == ("--vary hw-network-latency changes no figure in this sweep.",)


def test_a_trace_is_swept_and_resumed_until_it_is_edited(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("timestamp,prompt_len,output_len\n0,10,5\n1,20,5\n2,30,5\n")
    grid = {"model": "gpt2", "hw": "h100", "requests": trace, "vary": "trace-speed=1,2", "jobs": 1}
    assert [sweep(**grid, out=tmp_path / "grid.csv").resumed for _ in range(2)] == [0, 2]
    trace.write_text(trace.read_text() + "3,40,5\n")
    with pytest.raises(InputError, match="another sweep"):
        sweep(**grid, out=tmp_path / "grid.csv")


def test_a_key_of_a_hardware_file_is_an_axis():
    grid = {"vary": ["hw=teach,h100", "reduce-cycles=0,600"], "context": 16, "objective": "latency", "jobs": 1}
    rows = sweep("toy", **grid).rows
    assert [row["hw_reduce_cycles"] for row in rows] == ["0", "600"] * 2
    assert rows[0]["tokens_per_s"] == pytest.approx(
        plan("toy", hw="teach", context=16, objective="latency", hw_set="reduce_cycles=0").tokens_per_s, rel=1e-5
    )
    assert rows[0]["tokens_per_s"] > rows[1]["tokens_per_s"] and rows[2]["tokens_per_s"] == rows[3]["tokens_per_s"]
    with pytest.raises(InputError, match="no hardware of this sweep"):
        sweep("toy", hw="h100", vary="hop_cycles=1,2")


def test_targets_and_rates_are_axes_that_resume(tmp_path):
    grid = {"model": "llama-3.1-8b", "hw": "h100", "num_requests": 200, "vary": "request-rate=1,900", "jobs": 1}
    quiet, flooded = sweep(**grid, out=tmp_path / "rates.csv").rows
    assert quiet["sustained"] and not flooded["sustained"]
    alone = plan("llama-3.1-8b", hw="h100", num_requests=200, request_rate=1)
    assert quiet["ttft_p99_ms"] == pytest.approx(alone.ttft_ms.p99, rel=1e-5)
    assert sweep(**grid, out=tmp_path / "rates.csv").resumed == 2
    slow, impossible = sweep("llama-3.1-8b", hw="h100", batch=64, vary="min-speed=50,1e6", jobs=1).rows
    assert (slow["meets_targets"], impossible["meets_targets"], slow["replicas"]) == (True, False, 1)


def test_a_plot_names_its_lines_and_what_it_leaves_out(tmp_path):
    (gpu := tmp_path / "$a_b$.toml").write_text('format = 1\nkind = "gpu"\nbase = "h100"\n')
    result = sweep(**{**GRID, "hw": gpu})
    result.save_plot(tmp_path / "grid.svg")
    text = (tmp_path / "grid.svg").read_text()
    assert all(words in text for words in ("context 64k", "on $a_b$", "1 of 6 points", "Speed for each user"))
    assert "1 device at $3.00 an hour" in text and "Concurrent users" in text
    with pytest.raises(InputError, match="no column max_rate"):
        result.save_plot(tmp_path / "grid.png", "max_rate")
