"""The CD that Bochs boots.

Only the checkout and what it takes to mount the CD are loaded at boot. Python and the libraries
stay on the CD, so that the guest reads just the parts that it uses.
"""

import lzma
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from emulation import debian, guest, libraries, python
from emulation.host import call, write

CDROM = Path("/cdrom")
INSTRUCTIONS_PER_SECOND = 100_000_000  # about what Bochs manages
KERNEL_ARGUMENTS = [
    "console=ttyS0 quiet",
    # A panic, which also follows the end of init.sh, makes a triple fault, and Bochs exits.
    "panic=-1 reboot=triple",
    # Without these the kernel panics on XSETBV, or Bochs aborts. setcpuid needs Linux 6.15.
    "setcpuid=324 acpi=off",
    # Once AMX is on, Bochs can miss a small write to code that it has run. Without retpolines
    # the kernel rewrites its busiest code in that way, and may then panic on the stale copy.
    "spectre_v2=retpoline,generic",
    # The rest turns off what we do not need.
    "clearcpuid=waitpkg ibt=off no5lvl nopku mitigations=off nokaslr",
    "cryptomgr.notests",
    # Bochs counts instructions for cycles, so at the CPU's nominal rate the clock would crawl.
    f"tsc=reliable tsc_early_khz={INSTRUCTIONS_PER_SECOND // 1000} lpj=400000",
]


def kernel() -> Path:
    """The folder of vmlinuz and its modules."""
    package = f"linux-image-cloud-amd64/{debian.BACKPORTS}"
    root = debian.root("kernel", [package], suites=[debian.SUITE, debian.BACKPORTS])
    return next(root.glob("usr/lib/modules/*"))


def add_module(name: str, folder: Path) -> None:
    """Put a kernel module in the folder, numbered to come after those that it needs."""
    if any(folder.glob(f"??-{name}")):
        return
    code = lzma.decompress(next(kernel().rglob(f"{name}.ko.xz")).read_bytes())
    for needs in re.findall(rb"\0depends=([^\0]+)", code):
        for needed in needs.decode().split(","):
            add_module(needed, folder)
    (folder / f"{len([*folder.iterdir()]):02}-{name}").write_bytes(code)


def job(command: Sequence[str], runs: Sequence[Mapping[str, str]]) -> str:
    """The lines that init.sh runs: the command once with each set of variables."""
    return "".join(
        shlex.join(["run", *(f"{name}={value}" for name, value in variables.items()), *command])
        + "\n"
        for variables in runs
    )


def add_environment(version: str, memory: Path) -> dict[str, str]:
    """Add an environment with this version of oneDNN, and return the variables that select it."""
    name = f"onednn-{version}"
    library = next(libraries.VERSIONS[version]().glob("lib/libdnnl.so.3.*"))
    imports = [Path("/checkout"), CDROM / "site"]
    guest.write_environment(memory / name, Path("/"), imports, CDROM / name / library.name)
    (memory / name / "bin/python").symlink_to(f"/usr/bin/{python.NAME}")
    return {
        "PATH": f"/{name}/bin:/bin",
        "HOME": "/tmp",
        "LD_LIBRARY_PATH": str(CDROM / name),  # conda-forge's build needs its own C++ runtime
        # These keep the reference off the instructions under test. Bochs faults in NumPy's log too.
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_ENABLE_CPU_FEATURES": "X86_V3",
    }


def fill_memory(memory: Path, root: Path) -> None:
    """The guest's root file system, but for the environments and the job."""
    guest.copy_checkout("amd64", memory / "checkout")
    write(memory / "init", Path(__file__).with_name("init.sh").read_text(), 0o755)
    (memory / "bin").mkdir()
    shutil.copy(root / "usr/bin/busybox", memory / "bin")
    for link, target in {"usr": f"{CDROM}/usr", "lib": "usr/lib", "lib64": "usr/lib64"}.items():
        (memory / link).symlink_to(target)
    (memory / "modules").mkdir()
    for name in ("ata_piix", "sr_mod", "isofs"):
        add_module(name, memory / "modules")


def build(
    folder: Path,
    tools: Path,
    versions: Sequence[str],
    variables: Mapping[str, str],
    command: Sequence[str],
) -> None:
    """Write cd.iso in the folder. `tools` is a root with ISOLINUX and genisoimage."""
    root, memory = python.interpreter("amd64"), folder / "memory"
    runs = [add_environment(version, memory) | {**variables} for version in versions]
    python.rewrite_plugins()
    fill_memory(memory, root)
    write(memory / "job", job(command, runs))
    pack = "find . | cpio -o -H newc -R 0:0 >../initrd"
    call(root / "usr/bin/busybox", "sh", "-c", pack, cwd=memory)

    arguments = " ".join(KERNEL_ARGUMENTS)
    write(folder / "isolinux.cfg", f"DEFAULT /vmlinuz initrd=/initrd {arguments}\n")
    shutil.copy(tools / "usr/lib/ISOLINUX/isolinux.bin", folder)  # genisoimage writes to it
    contents = {
        **{name: folder / name for name in ("isolinux.bin", "isolinux.cfg", "initrd")},
        "ldlinux.c32": tools / "usr/lib/syslinux/modules/bios/ldlinux.c32",
        "vmlinuz": kernel() / "vmlinuz",
        "usr/bin/env": root / "usr/bin/busybox",  # for the first lines of scripts
        "site": python.site("amd64"),
        **{f"usr/{name}": root / "usr" / name for name in ("bin", "lib", "lib64")},
        **{f"onednn-{version}": libraries.VERSIONS[version]() / "lib" for version in versions},
    }
    call(
        *debian.program(tools, "usr/bin/genisoimage"),
        *("-quiet", "-r", "-D", "-input-charset", "utf-8", "-m", "*.a", "-o", folder / "cd.iso"),
        *("-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"),
        *("-graft-points", *(f"{name}={path}" for name, path in contents.items())),
    )
