"""Write cffi's generated files into a folder, with setup.py's sources and flags as recipe.json.

Usage: recipe.py FOLDER [SITE], from the checkout's root. SITE holds cffi, NumPy and setuptools.
"""

import json
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sys.path[:0] = sys.argv[2:]
    setup = runpy.run_path("setup.py")
    setup["dnnl"].compile(tmpdir=str(folder))
    extension = setup["native"].distutils_extension(tmpdir=str(folder), verbose=False)
    recipe = {
        "module": extension.name,
        "sources": extension.sources,
        "compile": [*extension.extra_compile_args, *(f"-I{d}" for d in extension.include_dirs)],
        "link": [*extension.extra_link_args, *(f"-l{name}" for name in extension.libraries)],
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
