"""Put a finished bundle in its folder. It replaces only what an earlier bundle wrote, and never follows a link."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workbench.core import files, sources
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError

FORMAT, VERSION = "inference-workbench bundle", 1
SETTINGS = "settings.json"
# check.py does not test these, since they may be edited. Their digests tell a later save whether they were.
_EDITABLE = "editable_sha256"
_AS_FIRST_RELEASED = {  # how the two scripts look in a bundle that has no digests of them
    "check.py": r'"""Does this machine give the answers.*verified answers\."\)\n',
    "requirements.txt": r"numpy==\S+\n((torch|torchao|onnxruntime|openvino)(-gpu\S*)?==\S+\n)+",
}
# What a bundle may come to hold, whatever its backend and preprocessing are.
_POSSIBLE_FILES = re.compile(
    r"check\.py|requirements\.txt|(settings|recipe|\w*processor_config)\.json|tokenizer.*|model\.(?!py$).*"
)


def check_usable(folder: Path, made_from: list[str]) -> None:
    """Refuse a folder that could not take a bundle, before a long search is spent on that bundle."""
    with draft_in(folder):
        to_replace(folder, [x.name for x in folder.iterdir() if _POSSIBLE_FILES.fullmatch(x.name)], made_from)


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A folder that is made here is removed again if nothing comes into it."""
    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.draft_in(folder) as draft:
            yield draft
    except OSError as error:
        raise WorkbenchError(f"Cannot write {folder}: {error.strerror or error}.", code=Code.CANNOT_WRITE) from error
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def seal(draft: Path, settings: dict[str, Any], scripts: dict[str, str]) -> None:
    """Write the scripts, and the settings with a digest of each file."""
    settings = settings | {"sha256": {file.name: _sha256(file) for file in sorted(draft.iterdir())}}
    for name, text in scripts.items():
        (draft / name).write_text(text, encoding="utf-8")
    settings[_EDITABLE] = {name: _sha256(draft / name) for name in scripts} | {SETTINGS: _own_digest(settings)}
    (draft / SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def to_replace(folder: Path, names: Iterable[str], made_from: list[str]) -> list[str]:
    """Return the earlier bundle's files, which may be replaced. Any other file with one of these names is an error."""
    listed, intact = _earlier_files(folder)
    sources.protect(made_from, (folder / name for name in {*names, *intact}))
    for name in sorted(set(names) - intact):
        if os.path.lexists(folder / name):
            why = "has been changed since it was bundled" if name in listed else "exists, and is not part of a bundle"
            raise WorkbenchError(f"{folder / name} {why}. Move it away, or choose another folder.")
    for name in sorted(intact):
        if not (folder / name).is_symlink() and not os.access(folder / name, os.W_OK):
            raise WorkbenchError(f"Cannot write {folder}: {name} is read-only.", code=Code.CANNOT_WRITE)
    return sorted(intact)


def move_in(draft: Path, folder: Path, replaced: list[str]) -> None:
    """Move the draft's files into the folder. If any step fails, the earlier bundle is put back."""
    names = sorted(file.name for file in draft.iterdir())
    (earlier := draft / ".earlier").mkdir()
    for name in set(names).intersection(replaced):
        (draft / name).chmod((folder / name).stat().st_mode & 0o777)
    moves = [(folder / name, earlier / name) for name in replaced] + [(draft / name, folder / name) for name in names]
    with contextlib.ExitStack() as undo:
        for old, new in moves:
            os.rename(old, new)
            undo.callback(os.rename, new, old)
        undo.pop_all()


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of a bundle whose files are the ones that were verified."""
    _, settings = files.read_json(folder / SETTINGS, FORMAT, VERSION)
    digests = settings.get("sha256")
    if not isinstance(digests, dict) or str(settings.get("engine")) not in digests:
        raise WorkbenchError(f"The bundle {folder} is damaged: its {SETTINGS} does not list its engine.")
    for name, digest in digests.items():
        if Path(name).name != name or not (folder / name).is_file() or _sha256(folder / name) != digest:
            raise WorkbenchError(f"The bundle {folder} is damaged: {name} is missing, or is not the verified file.")
    return settings


def _earlier_files(folder: Path) -> tuple[set[str], set[str]]:
    """Return the files that an earlier bundle in the folder lists, and those of them that are unchanged."""
    try:
        _, settings = files.read_json(folder / SETTINGS, FORMAT, VERSION)
        digests = {**settings["sha256"], **settings.get(_EDITABLE, {})}
    except (WorkbenchError, KeyError, TypeError):
        return set(), set()

    def is_intact(name: str) -> bool:
        if name == SETTINGS:
            return name not in digests or digests[name] == _own_digest(settings)
        if name in digests:
            return digests[name] == _sha256(folder / name)
        return bool(re.fullmatch(_AS_FIRST_RELEASED[name], (folder / name).read_text("utf-8", "replace"), re.DOTALL))

    listed = {name for name in (*digests, SETTINGS, *_AS_FIRST_RELEASED) if Path(name).name == name}
    return listed, {name for name in listed if (folder / name).is_file() and is_intact(name)}


def _own_digest(settings: dict[str, Any]) -> str:
    content = {name: value for name, value in settings.items() if name not in ("format", "version", _EDITABLE)}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
