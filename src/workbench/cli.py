"""The `workbench` command. It exits with 0 if the model agrees, 1 if it does not, and 2 on bad input."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.core import files


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description=wb.__doc__.splitlines()[0], allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        made = commands.add_parser(
            run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__, parents=parents, allow_abbrev=False
        )
        made.set_defaults(run=run)
        return made

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a model file, file.py:function or hf://owner/name")
    model.add_argument(
        "--inputs",
        metavar="FILE",
        help="one call: .npy, .npz, .safetensors, .pt, .txt, a picture or a folder of them; or a dataset: "
        ".csv, .tsv, .jsonl, COCO .json or a folder of classes (default: random)",
    )
    model.add_argument("--prompts", metavar="FILE", help="decode these: .txt with one on each line, a table, or sounds")
    model.add_argument("--new-tokens", metavar="N", type=int, help="for each prompt (default: 64)")
    model.add_argument("--chat", action="store_true", help="put each prompt in the chat template")
    model.add_argument("--max-kl", metavar="K", type=float, help="the mean KL divergence allowed, in nats")
    model.add_argument("--reference-precision", metavar="P", help="bf16 or fp16, where fp32 does not fit")
    model.add_argument(
        "--task", metavar="T", help="classification, embedding, detection, segmentation or transcription"
    )
    model.add_argument("--max-drop", metavar="D", type=float, help="the share of the metric that may be lost")
    model.add_argument("--column", metavar="NAME", action="append", help="the table's column of inputs; repeatable")
    model.add_argument("--label", metavar="NAME", help="the table's column of labels")
    model.add_argument("--limit", metavar="N", type=int, help="take only the first N items")
    model.add_argument("--batch-size", metavar="N", type=int, help="of the dataset or the prompts")
    model.add_argument("--output", metavar="NAME", dest="outputs", action="append", help="judge only this; repeatable")
    model.add_argument("--weights", metavar="FILE", help="a checkpoint for the Python model, or else the reference")
    model.add_argument(
        "--more-inputs", metavar="FILE", action="append", default=[], help="a further call to check; repeatable"
    )
    model.add_argument("--reference", metavar="MODEL", help="another model to judge against")
    model.add_argument("--calibration", metavar="FILE", help="a saved calibration or a dataset, for int8_calib")
    model.add_argument("--device", metavar="D", help="cpu or cuda (default: cuda if there is one)")
    model.add_argument(
        "--tolerance", metavar="T", type=float, help="the largest error allowed, over the output's scale"
    )
    model.add_argument("--atol", metavar="A", type=float, help="the largest absolute error allowed")
    model.add_argument("--min-sqnr-db", metavar="DB", type=float, help="the least signal-to-noise ratio allowed")
    model.add_argument("--timeout", metavar="S", type=float, default=600, help="seconds for each trial (default: 600)")

    compare = command(_compare, model)
    compare.add_argument("--backend", metavar="B", action="append", help="repeatable (default: the quick ones)")
    compare.add_argument(
        "--precision", metavar="P", action="append", help="repeatable (default: those that suit the device)"
    )
    compare.add_argument("--no-timing", dest="timing", action="store_false", help="only check")
    compare.add_argument(
        "--out", metavar="FILE", action="append", default=[], help="save the report as .json, .csv or .html; repeatable"
    )
    explain = command(_explain, model)
    explain.add_argument("--backend", metavar="B", default="onnxruntime", help="(default: onnxruntime)")
    explain.add_argument("--precision", metavar="P", help="(default: fp32, or as_is for a quantised file)")
    explain.add_argument("--reproducer", metavar="DIR", help="save the smallest failing piece here")
    explain.add_argument(
        "--repair", metavar="FILE", help="also keep layers in a wider format until it agrees, and save that engine"
    )
    command(_doctor)
    lab = command(_lab)
    lab.add_argument("folder", metavar="DIR", nargs="?", default="workbench-lab", help="(default: workbench-lab)")
    lab.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    return parser


def _request(arguments: argparse.Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its inputs and the settings."""
    from workbench.trials.settings import settings_among

    model, inputs, settings = wb.load(arguments.model), arguments.inputs, settings_among(vars(arguments))
    if arguments.weights and arguments.reference and model.kind != "torch":
        settings["reference"] = wb.load(arguments.reference, weights=arguments.weights)
    elif arguments.weights:
        model = wb.load(model, weights=arguments.weights)
    reading = {"inputs": arguments.column} | {name: vars(arguments)[name] for name in ("label", "limit", "batch_size")}
    if arguments.prompts:
        if inputs:
            raise wb.WorkbenchError("Give --inputs or --prompts, not both.")
        source: Any = files.existing(arguments.prompts)
        source = (
            wb.inputs.dataset(source, **reading) if arguments.column or arguments.label or arguments.limit else source
        )
        sizes = {name: x for name in ("new_tokens", "batch_size") if (x := vars(arguments)[name]) is not None}
        inputs = wb.inputs.prompts(source, model, chat=arguments.chat, **sizes)
    elif arguments.new_tokens is not None or arguments.chat:
        raise wb.WorkbenchError("--new-tokens and --chat are for decoding: give --prompts.")
    elif any(value is not None for value in reading.values()):
        if inputs is None:
            raise wb.WorkbenchError("--column, --label, --limit and --batch-size are for a dataset: give --inputs.")
        inputs = wb.inputs.dataset(inputs, **reading)
    return model, inputs, settings


def _get_ready() -> None:
    """Before this process imports torch, so that the fork server can do the same on another core."""
    from workbench.workers import forkserver

    forkserver.get_ready("workbench.trials.trial")


def _compare(arguments: argparse.Namespace) -> int:
    """Check and time a model on backends and precisions."""
    _get_ready()
    from workbench.reports.report import file_type
    from workbench.views.tables import printable

    for path in arguments.out:
        file_type(path)
    model, inputs, settings = _request(arguments)
    report = wb.compare(model, inputs, backends=arguments.backend, precisions=arguments.precision, **settings)
    print(report)
    for path in arguments.out:
        report.save(path)
    for problem in (problems := report.problems()):
        print(printable(f"FAILED: {problem}"), file=sys.stderr)
    return 1 if problems else 0


def _explain(arguments: argparse.Namespace) -> int:
    """Name the layer at which a model goes wrong, the cause and a remedy."""
    _get_ready()
    model, inputs, settings = _request(arguments)
    call = model, inputs, arguments.backend, arguments.precision
    why = wb.explain(*call, **settings)
    print(why)
    if arguments.reproducer and why.culprit:
        print(f"The reproducer is in {why.save_reproducer(arguments.reproducer)}.")
    if arguments.repair:
        print(fix := wb.repair(*call[:3], arguments.precision or "fp32", **settings))
        if fix.result.status == "agrees":
            print(f"The engine is in {fix.save(arguments.repair)}.")
    return 0 if why.result and why.result.status == "agrees" else 1


def _doctor(arguments: argparse.Namespace) -> int:
    """Try each backend on each device, and show the cache."""
    from workbench import doctor

    for line in doctor.examine():
        print(line, flush=True)
    return 0


def _lab(arguments: argparse.Namespace) -> int:
    """Copy the notebooks into a folder, and open them in JupyterLab."""
    from workbench import lab

    folder = Path(arguments.folder).expanduser().absolute()
    for file in lab.copy_notebooks(folder):
        print(f"Kept your own {file}")
    print(f"The notebooks are in {folder / 'notebooks'}", flush=True)
    if not arguments.copy_only:
        os.execv(sys.executable, lab.command(folder))
    return 0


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
