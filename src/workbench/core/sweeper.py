"""Remove a process's temporary folders and stop its workers' server, if it dies without doing so itself.

A small second process runs this file, and acts when its owner's end of a pipe closes. A signal handler would have to
replace the user's, could be set from the main thread only, and would run neither inside C++ code nor on SIGKILL.
That process imports only the standard library, so that it starts in milliseconds.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterable

if __name__ != "__main__":
    from workbench.core import system

Leftover = str | int  # a folder's absolute path, or a process id
GRACE_S = 5  # for a process to end by itself

_leftovers: set[Leftover] = set()
_sweeper: subprocess.Popen[bytes] | None = None
_turn = threading.RLock()  # a finaliser may run while its own thread holds this


def watch(leftover: Leftover) -> None:
    """Have this folder removed, or this process stopped, when the current process ends."""
    global _sweeper
    with _turn, contextlib.suppress(OSError):  # without a sweeper, an ordinary exit still cleans up
        _leftovers.add(leftover)
        if _sweeper and _sweeper.poll() is None:
            _send(leftover, True)
            return
        command = [sys.executable, "-I", "-S", __file__]
        _sweeper = system.start_detached(command, bufsize=0, stdin=subprocess.PIPE, cwd=os.path.dirname(sys.executable))
        weakref.finalize(_sweeper, _dismiss)
        for known in list(_leftovers):
            _send(known, True)


def forget(leftover: Leftover) -> None:
    """Say that the folder or the process is gone."""
    with _turn, contextlib.suppress(OSError, KeyError):
        _leftovers.remove(leftover)
        _send(leftover, False)


def _send(leftover: Leftover, watched: bool) -> None:
    if _sweeper and _sweeper.stdin and not _sweeper.stdin.closed:
        _sweeper.stdin.write(f"{json.dumps([leftover, watched])}\n".encode())


def _dismiss() -> None:
    if _sweeper and _sweeper.stdin:
        _sweeper.stdin.close()
        if sys.platform != "win32":  # where it may have to wait for this process to let go of its files
            with contextlib.suppress(subprocess.TimeoutExpired):
                _sweeper.wait(GRACE_S)


def _disown() -> None:
    """A forked child must not keep its parent's pipe open."""
    global _sweeper, _turn
    if _sweeper and _sweeper.stdin:
        _sweeper.stdin.close()
        _sweeper.poll()  # which finds that it is no child of this process
    _sweeper, _turn = None, threading.RLock()
    _leftovers.clear()


def _signalled(processes: Iterable[int], number: int) -> list[int]:
    """Send the signal, and return the processes that still exist."""
    reached = []
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process, number)
            reached.append(process)
    return reached


def _remove_folders() -> bool:
    """Say whether all are gone. Windows does not remove a file that is open or mapped."""
    folders = [x for x in _leftovers if isinstance(x, str)]
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return not any(map(os.path.exists, folders))


def _stop(processes: list[int]) -> None:
    running = _signalled(processes, signal.SIGTERM)
    if sys.platform == "win32":  # where that ends a process at once, though its files stay locked for a moment
        return
    deadline = time.monotonic() + GRACE_S
    while running and time.monotonic() < deadline:
        _remove_folders()  # a worker may write more until it has been stopped
        time.sleep(0.02)
        running = _signalled(running, 0)
    _signalled(running, signal.SIGKILL)


def _sweep() -> None:
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP", "SIGINT"):  # a job's runner may signal every process
            signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin:
        leftover, watched = json.loads(line)
        (_leftovers.add if watched else _leftovers.discard)(leftover)
    _stop([x for x in _leftovers if isinstance(x, int)])
    deadline = time.monotonic() + GRACE_S
    while not _remove_folders() and time.monotonic() < deadline:
        time.sleep(0.1)


if __name__ == "__main__":
    _sweep()
else:
    system.after_fork(_disown)
