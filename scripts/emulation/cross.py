"""Check that csrc/ compiles for aarch64 without a warning. CI runs this; it needs no guest.

It uses the system's cross-compiler, and this interpreter's cffi, NumPy and headers.
"""

import json
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from emulation.extension import RECIPE, compile_and_link
from emulation.host import CHECKOUT, EmulationError, call, require


def check(folder: Path) -> None:
    gcc = require("aarch64-linux-gnu-gcc", purpose="(Debian's gcc-aarch64-linux-gnu)")
    call(sys.executable, RECIPE, folder, cwd=CHECKOUT)
    headers = Path(sysconfig.get_path("include"))
    # Debian's pyconfig.h looks for one of the target's own. Ours describes the same sizes.
    config = headers.parent / (sysconfig.get_config_var("MULTIARCH") or "") / headers.name
    if config.is_dir():
        (folder / "aarch64-linux-gnu").symlink_to(config.parent)
    command = [gcc, "-Wall", "-Werror", f"-I{headers}", f"-I{folder}"]
    compile_and_link(command, json.loads((folder / "recipe.json").read_text()), CHECKOUT, folder)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        try:
            check(Path(temporary))
        except EmulationError as error:
            sys.exit(str(error))
