"""Parse the command line, run one command, and turn its failure into an exit code."""

import argparse
import sys
from collections.abc import Sequence

from onednn_ops.cli import audit, bench, check, execute, info, run

COMMANDS = {
    "info": (info, "show the oneDNN library, CPU features and threads in use"),
    "check": (check, "check every operator on every device of this machine"),
    "run": (run, "run an ONNX model; explain, profile or check its steps"),
    "exec": (execute, "run a Python script with onnxruntime's sessions switched to ours"),
    "audit": (audit, "find what bf16 does to an ONNX model, and what to keep in fp32"),
    "bench": (bench, "time operators and models beside the peers that are installed"),
}

# Their messages stand alone. Any other error is shown with the name of its type.
_EXPECTED_ERRORS = (ValueError, TypeError, IndexError, NotImplementedError, OSError, ImportError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onednn-ops",
        description="oneDNN operators for NumPy arrays, in fp32 and bf16.",
        epilog="Exit code: 0 on success, 1 for a wrong result or missed budget, 2 for an error.",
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
        return int(module.run(args))
    except KeyboardInterrupt:
        print("onednn-ops: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        if sys.flags.dev_mode:  # python -X dev shows the traceback
            raise
        message = " ".join(str(error).split())
        if not (message and isinstance(error, _EXPECTED_ERRORS)):
            message = f"{type(error).__name__}: {message}".removesuffix(": ")
        print(f"onednn-ops {args.command}: {message}", file=sys.stderr)
        return 2
