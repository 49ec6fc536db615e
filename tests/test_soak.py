"""A tiny run of scripts/soak.py, and proof that it notices what it looks for."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "scripts/soak.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# Case 0 is wrong, case 1 crashes and case 2 hangs.
FAULTS = """
import os, signal, sys, time
sys.path.insert(0, sys.argv.pop())
import soak

def broken(number, device, pick):
    if number == 0:
        return "a wrong value"
    if number == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    soak.PATIENCE = 1
    next(soak.watched([number]))
    time.sleep(60)

soak.KINDS = {broken: 1}
print([soak.in_child([number]) for number in range(3)])
"""

# The tiny soak draws too few of the rarer kinds. Five numbers reach each family of weighted model.
EACH_KIND = """
import itertools, random, sys
sys.path.insert(0, sys.argv.pop())
import soak

kinds = soak.float64_shapes, soak.lasting_session, soak.dropped_session
cases = itertools.product(kinds, range(5), soak.AVAILABLE)
print(*{kind(number, device, random.Random(number)) for kind, number, device in cases})
"""


def run(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=300)


def test_a_tiny_soak_passes():
    done = run(SOAK, "--count", "160")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^160 cases on auto.*, [1-9]\d* forks, 0 failures", done.stdout, re.M)


def test_each_kind_of_case_passes_on_every_device():
    done = run("-c", EACH_KIND, SOAK.parent)
    assert done.stdout.split() == ["None"], done.stdout + done.stderr


def test_a_mismatch_a_crash_and_a_hang_are_reported_with_their_replay():
    said = run("-c", FAULTS, SOAK.parent).stdout
    assert "[1, 1, 1]" in said
    for number, what in enumerate(["a wrong value", "died of SIGKILL", "hung"]):
        assert f"{what}\n  replay: python scripts/soak.py --seed {number} --count 1" in said
