"""Run the device checks on this machine."""

import argparse
from collections import Counter
from functools import partial

from onednn_ops.base import output
from onednn_ops.base.settings import DEVICES
from onednn_ops.cli import isa
from onednn_ops.ops.catalogue import every_operator
from onednn_ops.testing import samples
from onednn_ops.testing.samples import STATUSES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="operators to check (default: all)")
    parser.add_argument(
        "--devices",
        metavar="D,...",
        help=f"devices to check, apart by commas (default: {','.join(DEVICES)})",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--isa",
        action="store_true",
        help="repeat at each instruction-set level of this CPU, and show where they differ",
    )


def run(args: argparse.Namespace) -> int:
    known = every_operator()
    if unknown := [name for name in args.ops if name not in known]:
        raise ValueError(f"unknown operator {unknown[0]!r}; choose from {', '.join(known)}")
    names = [*dict.fromkeys(args.ops or known)]
    devices = DEVICES if args.devices is None else (*dict.fromkeys(args.devices.split(",")),)
    if unknown := [name for name in devices if name not in DEVICES]:
        raise ValueError(f"unknown device {unknown[0]!r}; choose from {', '.join(DEVICES)}")
    if args.isa:
        return isa.compare(isa.Selection(names, devices), args.json)
    check = partial(samples.check, devices=devices) if args.devices else samples.check
    outcomes = [o for name in output.progress(names, str) for o in check(known[name])]
    totals = Counter(o.status for o in outcomes)
    counts = Counter((o.op, o.device, o.status) for o in outcomes)
    failures = [o for o in outcomes if o.status == "failed"]
    if args.json:
        rows = [
            {"op": name, "device": device} | {s: counts[name, device, s] for s in STATUSES}
            for name in names
            for device in devices
        ]
        listed = {"results": rows, "failures": [o._asdict() for o in failures]}
        output.print_json({status: totals[status] for status in STATUSES} | listed)
    else:
        cells = [
            [name, *("/".join(str(counts[name, d, s]) for s in STATUSES) for d in devices)]
            for name in names
        ]
        output.show(output.table(["/".join(STATUSES), *devices], cells))
        for o in failures[:20]:
            output.show(f"FAILED {o.op} {o.dtype} on {o.device}, {o.case}: {o.detail}")
        if totals["unchecked"]:
            output.show("unchecked: the reference ran, and had only itself to agree with")
        output.show(", ".join(f"{totals[status]} {status}" for status in STATUSES))
    return 1 if failures else 0
