"""Files go to other people, so they name neither the builder's folders nor the host."""

import contextlib
import hashlib
import json
import os
import re
import socket
from pathlib import Path
from typing import Any

# A slash that starts a word, or follows a compiler's flag or "file://". Those in addresses and fractions do not.
_PATH_START = re.compile(r"(?:(?<![\w/.~<+)\]}*-])|(?<=[\s\"']-[IL])|(?<=file://))/(?=[^\s/])")
_ANY_FOLDER = re.compile(r"[^/\n]{1,255}/")
_FOLDER_WITHOUT_SPACES = re.compile(r"[^/\s\"',;:<>()]+/")


def host_label(name: str) -> str:
    """Return a label that tells a host from the others in a cluster, and does not give away its name."""
    identity = name.encode()
    with contextlib.suppress(OSError):
        identity += Path("/etc/machine-id").read_bytes()  # without it, a guess at the name could be confirmed
    return f"host-{hashlib.sha256(identity).hexdigest()[:8]}"


def without_host(text: str, name: str = "") -> str:
    """Replace a host's name in the text with its label. The default is this host."""
    name = name or socket.gethostname()
    if (short := name.partition(".")[0]) == "localhost" or not short or short not in text:
        return text
    return re.sub(rf"(?<![\w-])({re.escape(name)}|{re.escape(short)})(?![\w-])", host_label(name), text)


def last_name(source: str) -> str:
    """Return the last part of a path. A hub name, or the text of a graph, stays as it is."""
    return source if source.startswith("hf://") or "\n" in source else Path(source).name or source


def without_folders(text: str) -> str:
    """Cut each path in the text to its last part. An installed library's file is named from its package on.

    A path starts with a folder that exists here, which tells it from an ONNX node's name such as /layer1/Conv.
    """
    kept, position = [], 0
    while found := _PATH_START.search(text, position):
        start, end = found.start(), _end_of_folders(text, found.start())
        _, installed, inside = text[start:end].rpartition("-packages/")
        is_path = end > found.end()
        kept += [text[position:start], "/" if not is_path else inside if installed else ""]
        position = end
    return "".join([*kept, text[position:]])


def forget_origin(folder: Path) -> None:
    """Remove the paths that transformers keeps in the configuration of a tokenizer or processor saved here."""

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        paths = [name for name in entries if name.endswith(("_file", "_path", "_dir"))]
        return {name: x for name, x in entries.items() if not (name in paths and str(x).startswith("/"))}

    for file in folder.glob("*_config.json"):
        text = file.read_bytes()
        if (plain := json.loads(text, object_hook=without_paths)) != json.loads(text):
            file.write_text(json.dumps(plain, indent=2) + "\n", encoding="utf-8")


def _end_of_folders(text: str, start: int) -> int:
    """Find the last part of the path at `start`. Only the disk can tell whether a space is part of a name."""
    end = start + 1
    while (folder := _ANY_FOLDER.match(text, end)) and os.path.isdir(text[start : folder.end()]):
        end = folder.end()
    while end > start + 1 and (folder := _FOLDER_WITHOUT_SPACES.match(text, end)):  # these may have been deleted
        end = folder.end()
    return end
