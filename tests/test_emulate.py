"""What can be tested of scripts/emulate without an emulator or a download."""

import importlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
AWKWARD = ["two words", "", "it's", '"$HOME" `id` \\', "*", "a\nb", "--", "--help", "graviton2"]


@pytest.fixture
def emulation(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    importlib.import_module("emulation.cli")
    return sys.modules["emulation"]


def emulate(*arguments, **environment):
    command = [sys.executable, SCRIPTS / "emulate", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_the_default_is_the_device_checks(emulation):
    args = emulation.cli.parse(["skylake"])
    assert " ".join(args.command) == "onednn-ops check --devices auto,onednn,native"


def test_the_command_is_left_as_it_is(emulation):
    args = emulation.cli.parse(["--onednn", "3.2", "skylake", "python", *AWKWARD])
    assert (args.onednn, args.cpu, args.command) == ("3.2", "skylake", ["python", *AWKWARD])


def test_help_names_the_cpus_and_the_fault_of_bochs(emulation):
    done = emulate("--help")
    assert done.returncode == 0
    assert all(word in done.stdout for word in [*emulation.cli.CPUS, "vdpbf16ps", "EMULATE_CACHE"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pentium python -V", "sapphire-rapids"),
        ("skylake --onednn 3.2", "options go before the CPU"),
        ("--onednn 3.2 graviton2", "is for x86"),
    ],
)
def test_wrong_arguments_are_explained(arguments, message):
    done = emulate(*arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


def test_a_host_without_the_tools_is_told_so(tmp_path):
    done = emulate("graviton2", PATH=str(tmp_path), EMULATE_CACHE=str(tmp_path))
    assert done.returncode == 125
    assert "is needed" in done.stderr or "must be Debian" in done.stderr


def test_words_survive_the_shell_of_the_guest(emulation):
    job = emulation.image.job(AWKWARD, [{"ONEDNN_X": "a 'b'"}])
    said = subprocess.check_output(["sh", "-c", f'run() {{ printf "%s\\0" "$@"; }}\n{job}'])
    assert said.decode().split("\0")[:-1] == ["ONEDNN_X=a 'b'", *AWKWARD]


def test_a_cached_folder_is_made_once_and_a_broken_one_again(emulation, monkeypatch, tmp_path):
    monkeypatch.setattr(emulation.host, "CACHE", tmp_path)
    made = []

    def fail(folder):
        (folder / "half").touch()
        raise OSError

    def make(folder):
        time.sleep(0.05)
        made.append([*folder.iterdir()])

    with pytest.raises(OSError):
        emulation.host.cached("part", 1, fail)
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda _: emulation.host.cached("part", 1, make), range(3)))
    assert made == [[]]
    assert emulation.host.cached("part", 2, make) != folder


def test_the_last_output_of_a_dead_emulator_is_passed_on(emulation, tmp_path, capfd):
    for name in {*emulation.bochs.PORTS, *emulation.bochs.LOGS}:
        (tmp_path / name).write_text("0\n3\n1" if name == "statuses" else f"in {name}\n")
    statuses = emulation.bochs.follow(SimpleNamespace(poll=lambda: 1), tmp_path)
    assert [next(statuses), next(statuses)] == [0, 3]
    with pytest.raises(emulation.host.EmulationError, match="in console"):
        next(statuses)
    assert capfd.readouterr() == ("in stdout\n", "in stderr\n")
