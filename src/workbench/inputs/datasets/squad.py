"""Questions on passages, in SQuAD's JSON format."""

import json
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, one_line
from workbench.inputs.datasets.table_files import Table
from workbench.inputs.reading import text_of


def is_squad(path: Path) -> bool:
    return path.suffix.lower() == ".json" and '"paragraphs"' in text_of(path)


def _text(entry: dict[str, Any], key: str) -> str:
    if not isinstance(entry[key], str) or not entry[key].strip():
        raise ValueError(f"a {key} is {json.dumps(entry[key])}")
    return entry[key]


def read(path: Path) -> Table:
    """Return the columns `question`, `context`, `answers` and `title`."""
    try:
        rows = [
            {
                "question": _text(asked, "question"),
                "context": _text(paragraph, "context"),
                "answers": [str(answer["text"]) for answer in asked.get("answers", ())],
                "title": str(article.get("title") or number),
            }
            for number, article in enumerate(json.loads(text_of(path))["data"])
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not SQuAD JSON, whose data has paragraphs with a context and qas ({one_line(error, 100)})."
        ) from None
    table = Table(path.name, path.parent, dict(enumerate(rows, 1)), "Question", keeps_spaces=True)
    table.usual_inputs = ["question", "context"]
    table.usual_label = "answers" if any(row["answers"] for row in rows) else ""
    return table
