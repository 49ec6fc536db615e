"""`onednn-ops exec`: run a Python program with onnxruntime's sessions switched to ours."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--precision P] [-m] SCRIPT [ARG ...]"
    parser.add_argument(
        "--precision", default="fp32", metavar="P", help="that of every session (default: fp32)"
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, as for python -m")
    # One list, so that argparse leaves all that follows the script alone, even "--".
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments"
    )


def run(args: argparse.Namespace) -> int:
    from onednn_ops.onnx import install  # before the script's folder can shadow what it imports

    if not (argv := args.program[args.program[:1] == ["--"] :]):
        raise ValueError("name a script to run")
    start: Callable[[], object]
    if args.m:
        home = [os.getcwd()]
        start = partial(runpy.run_module, argv[0], run_name="__main__", alter_sys=True)
    elif pkgutil.get_importer(argv[0]):  # a folder or a zip file, which runpy puts on the path
        home, start = [], partial(runpy.run_path, argv[0], run_name="__main__")
    else:
        with open(argv[0], "rb") as file:
            start = partial(_run_file, os.path.abspath(argv[0]), file.read())
        home = [os.path.dirname(os.path.realpath(argv[0]))]
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = home
    sys.argv = argv
    install(args.precision)
    try:
        start()
    except (Exception, KeyboardInterrupt) as error:
        _show(error)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    sys.exit(0)  # rather than return: the script may have closed stdout


def _run_file(path: str, source: bytes) -> None:
    """runpy would take `__main__` away again, while threads and exit handlers still need it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(source, path, "exec"), vars(main))


def _show(error: BaseException) -> None:
    """Its traceback, from the script's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
