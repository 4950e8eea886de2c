"""The `workbench` command.

It exits with 0 if the model agrees, 1 if it does not, 2 on bad input, and 3 if the gate could not tell.
"""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Sequence
from typing import Any

import workbench as wb
from workbench.cli import commands
from workbench.cli.request import model_arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description=wb.__doc__.splitlines()[0], allow_abbrev=False)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        made = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, parents=parents, allow_abbrev=False
        )
        made.set_defaults(run=run)
        return made

    model = model_arguments()
    precision = "a name, or a recipe's .json file"
    several, one, gate = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    several.add_argument("--backend", metavar="B", action="append", help="repeatable (default: the quick ones)")
    several.add_argument(
        "--precision",
        metavar="P",
        action="append",
        help=f"{precision}; repeatable (default: those that suit the device)",
    )
    one.add_argument("--backend", metavar="B", help="(default: onnxruntime, or llamacpp for a GGUF file)")
    one.add_argument("--precision", metavar="P", help=f"{precision} (default: fp32, or as_is for a quantised file)")
    for part in (threaded := argparse.ArgumentParser(add_help=False), one):
        part.add_argument("--threads", metavar="N", type=int, help="on the CPU (default: as many as torch takes)")
    gate.add_argument("--max-slowdown", metavar="S", type=float, help="0.1, the default, allows 10%% more time")

    def saves(made: argparse.ArgumentParser, formats: str) -> argparse.ArgumentParser:
        made.add_argument("--out", metavar="FILE", action="append", default=[], help=f"save {formats}; repeatable")
        return made

    compare = saves(command(commands.compare, model, several, threaded, gate), ".json, .csv, .html, .md or JUnit .xml")
    compare.add_argument("--no-timing", dest="timing", action="store_false", help="only check")
    compare.add_argument(
        "--baseline", metavar="EARLIER", help="a bundle, a model or a report: also fail on a regression from it"
    )
    diff = saves(command(commands.diff, gate), ".md, JUnit .xml or .html")
    for name in ("before", "after"):
        diff.add_argument(name, metavar=name.upper(), help="a report that was saved as .json")
    optimize = command(commands.optimize, model, several, threaded)
    optimize.add_argument("--goal", metavar="G", default="speed", help="speed or size (default: speed)")
    optimize.add_argument("--time-limit", metavar="S", type=float, default=300, help="seconds (default: 300)")
    optimize.add_argument("--out", metavar="DIR", required=True, help="the bundle's folder")
    optimize.add_argument(
        "--report", metavar="FILE", action="append", default=[], help="save .json, .csv, .md or .html; repeatable"
    )
    tune = saves(command(commands.tune, model, several), ".json, .csv, .md or .html")
    counts: dict[str, Any] = {"metavar": "N", "type": int, "nargs": "+", "action": "extend"}
    tune.add_argument("--threads", **counts, help="(default: powers of two)")
    tune.add_argument("--batch-sizes", **counts, help="(default: 1 8 32)")
    tune.add_argument("--p99-ms", metavar="MS", type=float, help="the time within which 99%% of the calls must end")
    saves(command(commands.profile, model, one), ".json, .csv, .md or .html")
    command(commands.bundle, model, one).add_argument("--out", metavar="DIR", required=True, help="the bundle's folder")
    explain = command(commands.explain, model, one)
    explain.add_argument("--reproducer", metavar="DIR", help="save the smallest failing piece here")
    explain.add_argument(
        "--repair", metavar="FILE", help="also correct the model, or widen layers until it agrees, and save that engine"
    )
    command(commands.doctor)
    lab = command(commands.lab)
    lab.add_argument("folder", metavar="DIR", nargs="?", default="workbench-lab", help="(default: workbench-lab)")
    lab.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit a CI runner's encoding
    atexit.register(gc.freeze)  # or Python's last collections walk all of torch, for half a second
    try:
        return arguments.run(arguments)
    except wb.WorkbenchError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
