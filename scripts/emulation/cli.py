"""The command line of scripts/emulate."""

import argparse
import platform
import signal
import sys
import textwrap
from collections.abc import Sequence

from emulation import bochs, libraries, qemu
from emulation.host import EmulationError, require, say

# Each name's ONEDNN_MAX_CPU_ISA, and what it offers.
X86 = {
    "sapphire-rapids": (None, "AMX"),
    "cooper-lake": ("AVX512_CORE_BF16", "AVX-512 with bf16"),
    "cascade-lake": ("AVX512_CORE_VNNI", "AVX-512 with VNNI"),
    "skylake": ("AVX512_CORE", "AVX-512"),
}
# Each name's model in QEMU, and what it offers. Pointer authentication is slow to emulate.
ARM = {
    "graviton2": ("neoverse-n1", "NEON"),
    "graviton3": ("neoverse-v1,pauth=off", "256-bit SVE and bf16"),
    "a64fx": ("a64fx", "512-bit SVE"),
}
CPUS = X86 | ARM
CHECKS = ["onednn-ops", "check", "--devices", "auto,onednn,native"]

DESCRIPTION = f"""\
Run a command on an emulated CPU. That shows values and kernels, never speed.
The default command is: {" ".join(CHECKS)}
"""
LISTING = "\n".join(f"  {name:17}{offers}" for name, (_, offers) in CPUS.items())
EPILOG = f"""\
CPUs:
{LISTING}

The Intel CPUs are Bochs's Sapphire Rapids, with one core. The lower ones limit
oneDNN through ONEDNN_MAX_CPU_ISA; other code still sees every feature.
{textwrap.fill(bochs.FAULT, 79)}
The Arm CPUs run under QEMU, with Debian's oneDNN 3.7. Its complaint about
MIDR_EL1 is harmless: QEMU's user mode has no such file.

COMMAND runs in a copy of the checkout, without the files that git ignores, and
what it writes there is lost. It has python, onednn-ops and pytest, with onnx,
hypothesis and scipy, and the caller's ONEDNN_*, DNNL_* and OMP_* variables.
Under Bochs it has no input and no other files. The exit status is that of the
first run to fail, or 125 if the setup or the emulator did.

The host must be Debian 12 or later on x86-64, with git and pip; and for Intel's
CPUs, gcc and one of micromamba, mamba and conda. Nothing is installed on it.

variables:
  EMULATE_CACHE    where downloads and builds go (default: .emulate_cache)
  CFLAGS           added to setup.py's flags; -DQUICK_BUILD builds faster

examples:
  scripts/emulate graviton2 pytest tests/ops/test_products.py
  scripts/emulate --onednn 3.2 sapphire-rapids onednn-ops check conv linear
"""


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/emulate",
        usage="%(prog)s [--onednn VERSION] CPU [COMMAND ...]",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--onednn",
        choices=[*libraries.VERSIONS],
        help="on x86, only PyPI's 3.2 or conda-forge's 3.13 (default: each in turn)",
    )
    parser.add_argument("cpu", choices=[*CPUS], metavar="CPU", help="one of those below")
    # argparse must not see the command, since it would take its options and drop a "--".
    end = next((index + 1 for index, word in enumerate(argv) if word in CPUS), len(argv))
    args = parser.parse_args(argv[:end])
    command = [*argv[end:]]
    args.command = (command[1:] if command[:1] == ["--"] else command) or CHECKS
    if args.command[0] in ("-h", "--help"):
        parser.parse_args(["--help"])
    if args.command[0].startswith("-"):
        parser.error(f"options go before the CPU, and {args.command[0]} is not a command")
    if args.onednn and args.cpu in ARM:
        parser.error("--onednn is for x86; the Arm CPUs have one version")
    return args


def emulate(args: argparse.Namespace) -> int:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise EmulationError("the host must be Debian on x86-64")
    if sys.version_info[:2] == (3, 10):
        raise EmulationError("Python 3.11 or later is needed")
    for tool in ("apt-get", "dpkg-deb", "git"):
        require(tool, purpose="to set up a guest")
    if args.cpu in ARM:
        return qemu.run(ARM[args.cpu][0], args.command)
    versions = [args.onednn] if args.onednn else [*libraries.VERSIONS]
    return bochs.run(X86[args.cpu][0], versions, args.command)


def main(argv: Sequence[str]) -> int:
    args = parse(argv)
    # An exception stops the emulator and removes its files; these signals would not.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        return emulate(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (EmulationError, OSError) as error:
        say(str(error))
        return 125
