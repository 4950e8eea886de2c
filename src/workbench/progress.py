"""Name the current step of long work, to a progress bar or to whoever is watching, and let them cancel it."""

import io
import logging
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, field

from workbench.errors import Cancelled


@dataclass
class Watcher:
    show: Callable[[str, float], None] = lambda text, done: None  # the step, and the share of the work that is done
    cancel: threading.Event = field(default_factory=threading.Event)
    task: str = ""
    done: float = 0.0


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def current() -> Watcher:
    return _watcher.get() or Watcher()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def bar() -> Iterator[None]:
    """Show a progress bar once the work has taken a second, unless somebody is watching already."""
    if _watcher.get():
        yield
        return
    from tqdm.auto import tqdm

    layout = "{percentage:3.0f}%|{bar}| {elapsed} {desc}"
    pause = 0.2 if "ipykernel" in sys.modules or sys.stderr.isatty() else 2  # a log keeps every refresh
    with tqdm(total=1.0, delay=1, leave=False, miniters=0, mininterval=pause, bar_format=layout) as meter:

        def show(text: str, done: float) -> None:
            meter.set_description_str(text, refresh=False)
            meter.update(done - meter.n)

        try:
            with watching(Watcher(show)):
                yield
        finally:
            meter.n = meter.total  # in a notebook, a bar that is not full stays on the page


def task(name: str, done: float | None = None) -> None:
    watcher = current()
    watcher.task, watcher.done = name, watcher.done if done is None else done
    step("")


def step(text: str) -> None:
    watcher = current()
    watcher.show(": ".join(filter(None, [watcher.task, text])), watcher.done)


def stop_if_cancelled() -> None:
    if current().cancel.is_set():
        raise Cancelled("Cancelled.")


@contextmanager
def native_stderr() -> Iterator[None]:
    """Pass what C++ code writes to stderr through `sys.stderr`, where `captured` can collect it."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            sys.stderr.write(file.read().decode(errors="replace"))


class _Echo(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self.stream = sys.stderr

    def write(self, text: str) -> int:
        self.stream.write(text)
        return super().write(text)


@contextmanager
def captured(*, echo: bool = False) -> Iterator[io.StringIO]:
    """Collect what the runtimes print, warn and log in this process. `echo` also passes it on, as it comes."""
    log = _Echo() if echo else io.StringIO()
    loggers = [logging.root, *(x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger))]
    handlers = {x: x.stream for logger in loggers for x in logger.handlers if type(x) is logging.StreamHandler}
    with warnings.catch_warnings(), redirect_stdout(log), redirect_stderr(log):
        warnings.filters = [entry for entry in warnings.filters if entry[0] != "error"]  # they are not the user's own
        warnings.showwarning = lambda *warning: print(warnings.formatwarning(*warning[:4]), end="", file=log)
        for handler in handlers:
            handler.setStream(log)
        try:
            yield log
        finally:
            for handler, stream in handlers.items():
                handler.setStream(stream)
