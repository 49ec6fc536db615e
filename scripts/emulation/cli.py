"""The command line of scripts/emulate."""

import argparse
import platform
import signal
import sys
from collections.abc import Sequence

from emulation import qemu
from emulation.host import EmulationError, say

# Each name's model in QEMU, and what it offers. Pointer authentication is slow to emulate.
ARM = {
    "graviton2": ("neoverse-n1", "NEON"),
    "graviton3": ("neoverse-v1,pauth=off", "256-bit SVE and bf16"),
    "a64fx": ("a64fx", "512-bit SVE"),
}
CHECKS = ["onednn-ops", "check", "--devices", "auto,onednn,native"]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/emulate")
    parser.add_argument("cpu", choices=[*ARM], metavar="CPU")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    args = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise EmulationError("the host must be Debian on x86-64")
        return qemu.run(ARM[args.cpu][0], args.command or CHECKS)
    except EmulationError as error:
        say(str(error))
        return 125
    except KeyboardInterrupt:
        return 130
