"""The flags that name a model, its inputs and the settings."""

import argparse
from typing import Any

import workbench as wb
from workbench.core import files
from workbench.core.tasks import TASKS

_ON_ONE_BACKEND = ("profile", "bundle", "explain")


def model_arguments() -> argparse.ArgumentParser:
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a model file, file.py:function or hf://owner/name")
    model.add_argument(
        "--inputs",
        metavar="FILE",
        help="one call: .npy, .npz, .safetensors, .pt, .txt, a picture or a folder of them; or a dataset: "
        ".csv, .tsv, .jsonl, .parquet, .xlsx, .conll, SQuAD or COCO .json, or a folder of classes (default: random)",
    )
    model.add_argument("--prompts", metavar="FILE", help="decode these: .txt with one on each line, a table, or sounds")
    model.add_argument("--new-tokens", metavar="N", type=int, help="for each prompt (default: 64)")
    model.add_argument("--chat", action="store_true", help="put each prompt in the chat template")
    model.add_argument("--max-kl", metavar="K", type=float, help="the mean KL divergence allowed, in nats")
    model.add_argument("--reference-precision", metavar="P", help="bf16 or fp16, where fp32 does not fit")
    model.add_argument("--task", metavar="T", help=f"one of {', '.join(TASKS)}")
    model.add_argument("--max-drop", metavar="D", type=float, help="the share of the metric that may be lost")
    model.add_argument("--column", metavar="NAME", action="append", help="the table's column of inputs; repeatable")
    model.add_argument("--label", metavar="NAME", action="append", help="the table's column of labels; repeatable")
    model.add_argument(
        "--group", metavar="NAME", help="the table's column whose items belong together, as a query's do"
    )
    model.add_argument("--limit", metavar="N", type=int, help="take only the first N items")
    model.add_argument("--batch-size", metavar="N", type=int, help="of the dataset or the prompts")
    model.add_argument("--output", metavar="NAME", dest="outputs", action="append", help="judge only this; repeatable")
    model.add_argument("--weights", metavar="FILE", help="a checkpoint for the Python model, or else the reference")
    model.add_argument(
        "--more-inputs",
        metavar="FILE",
        action="extend",
        type=files.matching,
        default=[],
        help="a further call to check, or a quoted pattern such as 'calls/*.npz'; repeatable",
    )
    model.add_argument(
        "--feedback",
        metavar="INPUT=OUTPUT",
        action="append",
        type=_input_and_output,
        help="give an input this output of the call before, by its name or position; repeatable",
    )
    model.add_argument("--reference", metavar="MODEL", help="another model to judge against")
    model.add_argument(
        "--calibration", metavar="FILE", help="a saved calibration or data, for int8_calib and fitted recipes"
    )
    model.add_argument("--device", metavar="D", help="cpu or cuda (default: cuda if there is one)")
    model.add_argument(
        "--tolerance", metavar="T", type=float, help="the largest error allowed, over the output's scale"
    )
    model.add_argument("--atol", metavar="A", type=float, help="the largest absolute error allowed")
    model.add_argument("--min-sqnr-db", metavar="DB", type=float, help="the least signal-to-noise ratio allowed")
    model.add_argument("--timeout", metavar="S", type=float, default=600, help="seconds for each trial (default: 600)")
    return model


def _input_and_output(text: str) -> tuple[str, str | int]:
    name, _, output = text.partition("=")
    if not name or not output:
        raise argparse.ArgumentTypeError(f"it is INPUT=OUTPUT, such as state=1, and not {text!r}")
    return name, int(output) if output.isdecimal() else output


def request(arguments: argparse.Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """Return the model, its inputs and the settings."""
    from workbench.workloads.settings import settings_among

    model, inputs, settings = wb.load(arguments.model), arguments.inputs, settings_among(vars(arguments))
    if arguments.backend is None and arguments.run.__name__ in _ON_ONE_BACKEND:
        arguments.backend = "llamacpp" if model.holds_tokenizer else "onnxruntime"
    settings["feedback"] = dict(arguments.feedback) if arguments.feedback else None
    if arguments.weights and arguments.reference and not model.is_python:
        settings["reference"] = wb.load(arguments.reference, weights=arguments.weights)
    elif arguments.weights:
        model = wb.load(model, weights=arguments.weights)
    reading = {"inputs": arguments.column, "label": "" if arguments.label == [""] else arguments.label}
    reading |= {name: vars(arguments)[name] for name in ("group", "limit", "batch_size")}
    if arguments.prompts:
        if inputs:
            raise wb.WorkbenchError("Give --inputs or --prompts, not both.")
        source: Any = files.existing(arguments.prompts)
        source = (
            wb.inputs.dataset(source, **reading) if arguments.column or arguments.label or arguments.limit else source
        )
        sizes = {name: x for name in ("new_tokens", "batch_size") if (x := vars(arguments)[name]) is not None}
        if model.is_language_file and arguments.reference:
            settings["reference"] = wb.load(settings["reference"])
        reader = settings["reference"] if model.is_language_file and arguments.reference else model
        inputs = wb.inputs.prompts(source, reader, chat=arguments.chat, **sizes)
    elif arguments.new_tokens is not None or arguments.chat:
        raise wb.WorkbenchError("--new-tokens and --chat are for decoding: give --prompts.")
    elif any(value is not None for value in reading.values()):
        if inputs is None:
            raise wb.WorkbenchError(
                "--column, --label, --group, --limit and --batch-size are for a dataset: give --inputs."
            )
        inputs = wb.inputs.dataset(inputs, **reading)
    return model, inputs, settings
