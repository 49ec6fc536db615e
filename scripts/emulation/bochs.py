"""Sapphire Rapids, under Bochs: QEMU has neither AVX-512 nor AMX."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from emulation import debian, guest, image
from emulation.host import EmulationError, say, scratch, write

PACKAGES = [
    *("bochs", "bochs-term", "bochsbios", "vgabios"),
    *("isolinux", "syslinux-common", "genisoimage"),
]
PORTS = ("console", "stdout", "stderr", "statuses")  # see init.sh
LOGS = {"screen": 6, "log": 6, "console": 40}  # and how many of their lines explain a crash
BOOTS, BOOT_SECONDS = 5, 600
WITHOUT_BF16 = ("AVX512_CORE", "AVX512_CORE_VNNI")
FAULT = (
    "Bochs scales the displacement of vdpbf16ps wrongly, so oneDNN 3.13's bf16 products with one "
    "row or one column fail here though the code may be right. So do oneDNN's int8 products on "
    "AMX, whose signed bytes Bochs reads as unsigned."
)


def configuration(tools: Path, speed: int) -> str:
    ports = (f"com{n}: enabled=1, mode=file, dev={name}\n" for n, name in enumerate(PORTS, 1))
    return f"""\
cpu: model=sapphire_rapids, count=1, ips={speed}, reset_on_triple_fault=0
memory: guest=1536, host=1536
clock: sync=none, time0=utc
romimage: file="{tools}/usr/share/bochs/BIOS-bochs-latest", options=fastboot
vgaromimage: file="{tools}/usr/share/bochs/VGABIOS-lgpl-latest"
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
display_library: term
plugin_ctrl: speaker=0
sound: driver=dummy
log: log
panic: action=fatal
error: action=ignore
{"".join(ports)}"""


@contextmanager
def started(tools: Path, folder: Path, speed: int) -> Iterator[subprocess.Popen[bytes]]:
    write(folder / "bochsrc", configuration(tools, speed))
    for name in {*PORTS, *LOGS}:
        write(folder / name, "")
    variables = {
        "LTDL_LIBRARY_PATH": f"{tools}/usr/lib/x86_64-linux-gnu/bochs/plugins",
        "BXSHARE": f"{tools}/usr/share/bochs",
        "TERM": "vt100",  # nobody sees the screen, but Debian's build must have one
    }
    command = [*debian.program(tools, "usr/bin/bochs-bin"), "-q", "-f", "bochsrc"]
    with (
        open(folder / "screen", "wb") as screen,
        subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=screen,
            stderr=screen,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def follow(process: subprocess.Popen[bytes], folder: Path) -> Iterator[int]:
    """Pass the guest's output on as it comes, and yield the status of each run as it ends."""
    reported, deadline = 0, time.monotonic() + BOOT_SECONDS
    with open(folder / "stdout", "rb") as stdout, open(folder / "stderr", "rb") as stderr:
        while True:
            # Asked first, so that whatever was written before the end is passed on below.
            dead = process.poll() is not None
            statuses = (folder / "statuses").read_bytes().split(b"\n")[reported:-1]
            for port, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
                stream.buffer.write(port.read())
                stream.flush()
            reported += len(statuses)
            yield from map(int, statuses)
            if dead:
                raise EmulationError(f"the emulator died\n{last_words(folder)}")
            if not reported and time.monotonic() > deadline:
                raise EmulationError(f"the guest did not boot\n{last_words(folder)}")
            time.sleep(0.05)


def last_words(folder: Path) -> str:
    return "\n".join(
        f"{name}: {line}"
        for name, count in LOGS.items()
        for line in (folder / name).read_text(errors="replace").splitlines()[-count:]
    )


@contextmanager
def booted(tools: Path, folder: Path) -> Iterator[Iterator[int]]:
    """The statuses of the runs.

    Bochs can miss the kernel's patches to its own code, and a tick at the wrong moment then makes
    it panic. Another speed moves the ticks.
    """
    for left in reversed(range(BOOTS)):
        say("booting")
        with started(tools, folder, image.INSTRUCTIONS_PER_SECOND + 300_007 * left) as process:
            statuses = follow(process, folder)
            try:
                next(statuses)
            except EmulationError:
                if left:
                    continue
                raise
            yield statuses
            return


def run(level: str | None, versions: Sequence[str], command: Sequence[str]) -> int:
    """Run the command with each version of oneDNN, in one boot. The first failure is returned."""
    tools = debian.root("bochs", PACKAGES)
    variables = guest.variables() | ({"ONEDNN_MAX_CPU_ISA": level} if level else {})
    failure = 0
    with scratch() as folder:
        image.build(folder, tools, versions, variables, command)
        with booted(tools, folder) as statuses:
            for version in versions:
                say(f"with oneDNN {version}")
                start, status = time.monotonic(), next(statuses)
                say(f"oneDNN {version}: status {status} after {time.monotonic() - start:.0f} s")
                if status and level not in WITHOUT_BF16:
                    say(FAULT)
                failure = failure or status
    return failure
