"""Arm, under QEMU's user mode: Python is emulated, and other programs are this machine's."""

import os
import shlex
import subprocess
from collections.abc import Sequence

from emulation import debian, guest, python
from emulation.host import scratch, write


def run(model: str, command: Sequence[str]) -> int:
    qemu = debian.root("qemu", ["qemu-user"]) / "usr/bin/qemu-aarch64"  # linked statically
    root, site = python.interpreter("arm64"), python.site("arm64")
    with scratch() as folder:
        tree, environment = folder / "checkout", folder / "environment"
        guest.copy_checkout("arm64", tree)
        guest.write_environment(environment, root, [tree, site])
        # -0 makes this script sys.executable, so that Python's children are emulated too.
        wrapper = environment / "bin/python"
        words = [qemu, "-cpu", model, "-L", root, "-0", wrapper, root / "usr/bin" / python.NAME]
        write(wrapper, f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n', 0o755)
        variables = guest.variables() | {
            "PATH": f"{environment}/bin:{os.defpath}",
            "HOME": str(folder),
            "TERM": os.environ.get("TERM", "dumb"),
            "OPENBLAS_CORETYPE": "ARMV8",  # the reference needs no SVE, which is slow to emulate
        }
        # Through env, a missing program is reported as a shell would.
        with subprocess.Popen(["env", "--", *command], cwd=tree, env=variables) as process:
            try:
                status = process.wait()
            finally:
                process.terminate()
    return status if status >= 0 else 128 - status
