"""Parse the command line, run one command, and turn its failure into an exit code."""

import argparse
import os
import sys
from collections.abc import Sequence

import onednn_ops as dnn
from onednn_ops.cli import bench, check, info

COMMANDS = {
    "info": (info, "show the oneDNN library, CPU features and threads in use"),
    "check": (check, "check every operator on every device of this machine"),
    "bench": (bench, "time operators beside NumPy, and PyTorch when it is installed"),
}

# Faults in the user's input or machine. Anything else is our bug and keeps its traceback.
_EXPECTED_ERRORS = (ValueError, OSError, ImportError, MemoryError, dnn.UnsupportedError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onednn-ops",
        description="oneDNN operators for NumPy arrays, in fp32 and bf16.",
        epilog="Exit code: 0 on success, 1 if a result was wrong, 2 on any other error.",
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, (module, summary) in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        module.add_arguments(commands.add_parser(name, help=summary, description=description))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    module, _ = COMMANDS[args.command]
    try:
        code: int = module.run(args)
        sys.stdout.flush()  # so that a closed pipe is met here, not at exit
        return code
    except KeyboardInterrupt:
        print("onednn-ops: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _EXPECTED_ERRORS as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"onednn-ops {args.command}: {message}", file=sys.stderr)
        return 2
