"""Cancel for work that has to run in the kernel and never looks for it, such as a user's own `build()`."""

import contextvars
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from workbench.core import progress

Value = TypeVar("Value")


def interruptible(step: str, work: Callable[[], Value]) -> Value:
    """Do the work in a thread of its own. Cancel returns at once, and interrupts that thread at its next line."""
    future = Future[Value]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    progress.step(step)
    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    try:
        while not wait([future], timeout=0.1).done:
            progress.stop_if_cancelled()
    except BaseException:
        if thread.ident and not future.done():  # Like Ctrl+C, SystemExit passes through `except Exception`.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
        raise
    return future.result()
