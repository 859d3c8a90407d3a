"""What only a real process shows."""

import os
import signal
import subprocess
import sys

import pytest
from command_line import ask, call, refused

from waferscale import __version__
from waferscale.cli import COMMANDS

COMMAND = [sys.executable, "-P", "-c", "from waferscale.cli import main; main()"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples(name):
    assert f"  waferscale {name}" in call(name, "--help").out.partition("Examples:")[2]


def test_list_names_what_the_other_commands_take():
    listed = ask("list")
    assert {"wse3", "teach", "h100"} <= {each["name"] for each in listed["hardware"]}
    for model in listed["models"]:
        found = ask("inspect", model["name"].upper())
        assert (found["family"], found["executable"]) == (model["family"], model["executable"])


def test_version_and_a_misspelt_command():
    assert call("--version").out == f"waferscale {__version__}\n"
    assert "inspect" in refused("inspekt", "gpt2")


def imported_by(args):
    done = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], *args], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    return imported


@pytest.mark.parametrize("args", [["--help"], ["list"], ["inspect", "gpt2"], ["plan", "llama-3.1-8b", "--hw", "h100"]])
def test_quick_commands_import_nothing_heavy(args):
    assert not imported_by(args) & {"numpy", "numba", "networkx", "huggingface_hub"}


def test_mapping_imports_only_numpy_of_the_heavy_packages():
    assert imported_by(["map", "gpt2"]) & {"numpy", "numba", "networkx", "huggingface_hub"} == {"numpy"}


def test_the_shell_completes_commands_and_models():
    def complete(words):
        env = {"_WAFERSCALE_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return subprocess.run(COMMAND, env=os.environ | env, capture_output=True, text=True).stdout.split()

    assert complete("waferscale ins") == ["plain,inspect"]
    assert complete("waferscale map kimi") == ["plain,kimi-k2"]


def test_a_closed_pipe_ends_it_quietly():
    with subprocess.Popen(
        [*COMMAND, "map", "gpt2", "--program"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        run.stdout.close()
        assert run.stderr.read() == b""
    assert run.returncode == 1


def test_an_ascii_terminal_gets_escapes():
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "inspect", "modèle"], env=env, capture_output=True)
    assert done.returncode == 2
    assert b"Traceback" not in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_a_run_cleanly():
    args = ["run", "toy", "--mesh", "16x16", "--context", "8k", "--tokens", "8000", "--ignore-eos"]
    with subprocess.Popen(
        [*COMMAND, *args],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as run:
        run.stdout.read(20)
        run.send_signal(signal.SIGINT)
        _, errors = run.communicate()
    assert run.returncode == 130
    assert errors.endswith(b"Interrupted.\n")
    assert b"Traceback" not in errors
