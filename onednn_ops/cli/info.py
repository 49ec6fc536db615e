"""`onednn-ops info`: what the package found on this machine."""

import argparse
from typing import Any

import onednn_ops as dnn
from onednn_ops.base import output
from onednn_ops.core import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def machine() -> dict[str, Any]:
    """`dnn.info()` for JSON output, where "version" is that of the format."""
    facts = dict(dnn.info())
    return {"package_version": facts.pop("version"), **facts}


def run(args: argparse.Namespace) -> int:
    facts = machine()
    if args.json:
        output.print_json(facts | {"routes": table.here()})
        return 0
    if library := facts["onednn"]:
        onednn = {"oneDNN": f"{library['version']}, {library['isa']}", "library": library["path"]}
    else:
        onednn = {"oneDNN": f"not loaded: {facts['onednn_error'] or 'turned off'}"}
    lines = {
        "onednn_ops": facts["package_version"],
        **onednn,
        "CPU": facts["cpu"],
        "features": " ".join(facts["cpu_features"]) or "none that we use",
        "kernels": facts["kernels"],
        "threads": facts["threads"],
        "bf16": "native" if facts["native_bf16"] else "not native: computed in fp32, rounded once",
        "device": facts["device"],
    }
    for name, value in lines.items():
        output.show(f"{name:<12}{value}")
    rows = [[row["family"], row["backend"], row["kind"]] for row in table.here()]
    output.show(f"\n{output.table(['family', 'on auto', 'kind of call'], rows)}")
    return 0
