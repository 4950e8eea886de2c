"""Files go to other people, so they name neither the builder's folders nor the host."""

import contextlib
import hashlib
import json
import os
import re
import socket
import sys
import uuid
from pathlib import Path, PureWindowsPath
from typing import Any

# A slash that starts a word, or follows a compiler's flag or "file://". Those in addresses and fractions do not.
_PATH_START = re.compile(r"(?:(?<![\w/.~<+)\]}*-])|(?<=[\s\"']-[IL])|(?<=file://))/(?=[^\s/])")
_ANY_FOLDER = re.compile(r"[^/\n]{1,255}/")
_FOLDER_WITHOUT_SPACES = re.compile(r"[^/\s\"',;:<>()]+/")
# A drive or a network share. The backslashes are doubled in the text of an OSError.
_WINDOWS_START = re.compile(r"(?:(?<!\w)|(?<=[-/]I))[A-Za-z]:(?:\\+|/(?!/))|(?<![\w\\])\\{2,4}[\w.-]+\\+")
_WINDOWS_FOLDER = re.compile(r"[^\\/\n\"<>|?*:]{1,255}[\\/]+")
_WINDOWS_FOLDER_WITHOUT_SPACES = re.compile(r"[^\\/\s\"',;:<>()]+[\\/]+")


def host_label(name: str) -> str:
    """Return a label that tells a host from the others in a cluster, and does not give away its name."""
    identity = name.encode()
    if sys.platform != "linux":
        identity += str(uuid.getnode()).encode()
    with contextlib.suppress(OSError):
        identity += Path("/etc/machine-id").read_bytes()  # without it, a guess at the name could be confirmed
    return f"host-{hashlib.sha256(identity).hexdigest()[:8]}"


def without_host(text: str, name: str = "") -> str:
    """Replace a host's name in the text with its label. The default is this host."""
    name = name or socket.gethostname()
    if (short := name.partition(".")[0]) == "localhost" or not short or short not in text:
        return text
    return re.sub(rf"(?<![\w-])({re.escape(name)}|{re.escape(short)})(?![\w-])", host_label(name), text)


def is_absolute(text: str) -> bool:
    """Say whether this is a whole path on any system, since a file may have been written on another."""
    return text.startswith("/") or PureWindowsPath(text).is_absolute()


def last_name(source: str) -> str:
    """Return the last part of a path. A hub name, or the text of a graph, stays as it is."""
    if source.startswith("hf://") or "\n" in source:
        return source
    return (PureWindowsPath if PureWindowsPath(source).is_absolute() else Path)(source).name or source


def without_folders(text: str) -> str:
    """Cut each path in the text to its last part. An installed library's file is named from its package on.

    A path starts with a folder that exists here, which tells it from an ONNX node's name such as /layer1/Conv.
    """
    text = _without_windows_folders(text)
    if sys.platform == "win32":  # where a slash would be taken for the root of the current drive
        return text
    kept, position = [], 0
    while found := _PATH_START.search(text, position):
        start, end = found.start(), _end_of_folders(text, found.start())
        _, installed, inside = text[start:end].rpartition("-packages/")
        is_path = end > found.end()
        kept += [text[position:start], "/" if not is_path else inside if installed else ""]
        position = end
    return "".join([*kept, text[position:]])


def _without_windows_folders(text: str) -> str:
    kept, position = [], 0
    while found := _WINDOWS_START.search(text, position):
        start, end = found.span()
        is_drive = found[0][1] == ":"  # Looking at a share would go out to the network.
        while is_drive and (folder := _WINDOWS_FOLDER.match(text, end)) and os.path.isdir(text[start : folder.end()]):
            end = folder.end()
        while folder := _WINDOWS_FOLDER_WITHOUT_SPACES.match(text, end):
            end = folder.end()
        _, installed, inside = re.sub(r"\\+", "/", text[start:end]).rpartition("-packages/")
        is_path = end > found.end()
        kept += [text[position:start], found[0] if not is_path else inside if installed else ""]
        position = end
    return "".join([*kept, text[position:]])


def forget_origin(folder: Path) -> None:
    """Remove the paths that transformers keeps in the configuration of a tokenizer or processor saved here."""

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        paths = [name for name in entries if name.endswith(("_file", "_path", "_dir"))]
        return {name: x for name, x in entries.items() if not (name in paths and is_absolute(str(x)))}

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
