"""Calls that differ between Linux, macOS and Windows."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_SIGNALS = {
    "SIGABRT": "aborted",
    "SIGSEGV": "crashed with a segmentation fault",
    "SIGFPE": "crashed on arithmetic such as an integer division by zero",
    "SIGILL": "used an instruction that this processor lacks",
    "SIGKILL": "was killed, most likely for running out of memory",
}
_WINDOWS_FAULTS = {0xC0000409: "SIGABRT", 0xC0000005: "SIGSEGV", 0xC0000094: "SIGFPE", 0xC000001D: "SIGILL"}
_FIRST_WINDOWS_FAULT = 0x80000000

# The first lines of a program that `start_connected` runs.
_CONNECT = """import os, sys, multiprocessing.connection as pipes
if sys.platform == "win32":
    connection = pipes.PipeConnection(int(sys.argv[1]))
    os.set_handle_inheritable(connection.fileno(), False)
else:
    connection = pipes.Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
"""


def start_detached(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process that is out of reach of this one's Ctrl-C, and does not hold its input or output open."""
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | options
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    return subprocess.Popen(command, **options)


def start_connected(program: str) -> tuple[subprocess.Popen[bytes], Any]:
    """Start Python detached. Return it with one end of a pipe, whose other end the program has as `connection`."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-P", "-c", _CONNECT + program, str(theirs.fileno())]
        if sys.platform == "win32":
            os.set_handle_inheritable(theirs.fileno(), True)
            handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]})
            return start_detached(command, startupinfo=handles), ours
        return start_detached(command, pass_fds=[theirs.fileno()]), ours


def after_fork(function: Callable[[], None]) -> None:
    """Have a forked child call this first, on the systems that can fork."""
    if sys.platform != "win32" and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def leave_working_folder() -> None:
    """A process that outlasts a call must not stay in the user's folder, which Windows could then not delete."""
    os.chdir(Path(sys.executable).anchor)


def make_expendable() -> None:
    """Have this process leave no core dump, and be the first that Linux ends when memory runs out."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_bytes(b"1000")


def compiler_remedy() -> str:
    """Say how to get the C++ compiler that Inductor would use. The text is empty if it is there."""
    if sys.platform == "win32":
        names, remedy = ["cl"], "install Visual Studio's C++ build tools, and start from their command prompt"
    elif sys.platform == "darwin":
        names, remedy = ["clang++"], "run `xcode-select --install`"
    else:
        names, remedy = ["g++", "clang++"], "install g++ or clang++"
    found = next(filter(None, map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else names)), None)
    if sys.platform == "darwin" and found == "/usr/bin/clang++":  # without the tools, this only offers to install them
        found = None if subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode else found
    return "" if found else f"{remedy}, or point CXX at one"


def was_killed(exit_code: int) -> bool:
    """Say whether a process was ended from outside, as the system does when memory runs out."""
    return sys.platform != "win32" and exit_code == -signal.SIGKILL


def describe_exit(exit_code: int) -> str:
    """Say how a process ended, from its exit code."""
    if exit_code >= _FIRST_WINDOWS_FAULT:
        return f"{_SIGNALS.get(_WINDOWS_FAULTS.get(exit_code, ''), 'crashed')} (0x{exit_code:X})"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    name = next((x.name for x in signal.Signals if x == -exit_code), f"signal {-exit_code}")
    return f"{_SIGNALS.get(name, 'crashed')} ({name})"
