"""Copy the notebooks and their data out of the package, and open them in JupyterLab."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from workbench.core.errors import WorkbenchError

_PACKAGE = Path(__file__).parent


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the files that are missing. Return those that were there already and differ from the package's."""
    source = _PACKAGE / "lab_files" if (_PACKAGE / "lab_files").is_dir() else _PACKAGE.parent.parent  # a checkout
    edited = []
    entries = [entry for part in ("notebooks", "data") for entry in sorted((source / part).iterdir())]
    for file in filter(Path.is_file, entries):
        target = folder / file.relative_to(source)
        try:
            if not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
            elif target.read_bytes() != file.read_bytes():
                edited.append(target)
        except OSError as error:
            raise WorkbenchError(f"Cannot copy the notebooks to {folder}: {error.strerror}.") from None
    return edited


def open_lab(folder: Path) -> int:
    """Run JupyterLab in place of this process. Windows cannot do that, so there this one waits for it."""
    if sys.platform == "win32":
        return subprocess.call(command(folder))
    os.execv(sys.executable, command(folder))


def command(folder: Path) -> list[str]:
    """Return the command that opens the first notebook, on loopback, with a token and without update checks."""
    settings = [
        "--ip=127.0.0.1",
        f"--ServerApp.root_dir={folder}",
        "--LabApp.default_url=/lab/tree/notebooks/01_onnx_precision.ipynb",
    ]
    settings += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = {"websocket_max_message_size": 2**31 - 1}  # an upload is one message
    settings += [f"--ServerApp.tornado_settings={server}"]
    if sys.platform != "win32" and os.geteuid() == 0:
        settings.append("--allow-root")
    return [sys.executable, "-m", "jupyterlab", *settings]
