"""Name the current step of long work, to a progress bar or to whoever is watching, and let them cancel it."""

import html
import io
import logging
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TextIO

from workbench.core.errors import Cancelled


@dataclass
class Watcher:
    show: Callable[[str, float], None] = lambda text, done: None  # the step, and the share of the work that is done
    cancel: threading.Event = field(default_factory=threading.Event)
    latest: str = ""  # the last result, which is shown while the next one is worked on
    task: str = ""
    done: float = 0.0
    call: int = 0  # the index of the inputs that the current step runs


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_turn = threading.RLock()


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
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    with _cell_bar() if hasattr(shell, "kernel") else _terminal_bar() as show, watching(Watcher(show)):
        yield


@contextmanager
def _terminal_bar() -> Iterator[Callable[[str, float], None]]:
    from tqdm import tqdm

    layout = "{percentage:3.0f}%|{bar}| {elapsed} {desc}"
    # disable=None leaves it out of a log, which would keep every refresh.
    with tqdm(total=1.0, delay=1, leave=False, miniters=0, mininterval=0.2, bar_format=layout, disable=None) as meter:

        def show(text: str, done: float) -> None:
            meter.set_description_str(text, refresh=False)
            meter.update(done - meter.n)

        yield show


@contextmanager
def _cell_bar() -> Iterator[Callable[[str, float], None]]:
    """Draw a bar in plain HTML and empty it at the end. A saved notebook would show tqdm's as "model not found"."""
    from IPython.display import DisplayHandle

    handle, start, drawn = DisplayHandle(), time.monotonic(), 0.0

    def show(text: str, done: float) -> None:
        nonlocal drawn
        if (elapsed := time.monotonic() - start) > max(1, drawn + 0.2):
            words = f'<span class="tex2jax_ignore mathjax_ignore">{elapsed:.0f} s {html.escape(text)}</span>'
            draw = handle.update if drawn else handle.display
            draw({"text/html": f'<progress value="{done:.2f}"></progress> {words}'}, raw=True)
            drawn = elapsed

    try:
        yield show
    finally:
        if drawn:
            handle.update({}, raw=True)


@contextmanager
def part(name: str, number: int, count: int) -> Iterator[None]:
    """Run one of several equal parts of the work, each of which counts its own progress from 0 to 1."""
    outer = current()

    def show(text: str, done: float) -> None:
        outer.show(": ".join(filter(None, [name, text])), (number + done) / count)

    with watching(Watcher(show, outer.cancel)):
        yield


def task(name: str, done: float | None = None) -> None:
    watcher = current()
    watcher.task, watcher.done = name, watcher.done if done is None else done
    step("")


def step(text: str, call: int = 0) -> None:
    watcher = current()
    watcher.call = call
    doing = ": ".join(filter(None, [watcher.task, text]))
    watcher.show(f"{watcher.latest}; now {doing}" if watcher.latest else doing, watcher.done)


def latest(result: str) -> None:
    current().latest = result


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


class _Diverted(io.TextIOBase):
    """A stream that sends what this thread writes to `log`. Other threads keep their own stream."""

    def __init__(self, stream: TextIO, log: TextIO, echo: TextIO | None) -> None:
        self._stream, self._log, self._echo, self._owner = stream, log, echo, threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() != self._owner:
            return self._stream.write(text)
        if self._echo:
            self._echo.write(text)
        return self._log.write(text)


@contextmanager
def captured(*, echo: bool = False) -> Iterator[io.StringIO]:
    """Collect what the runtimes print, warn and log in this process. `echo` also passes it on, as it comes.

    Threads take turns here: the streams are the whole process's, and so is the state of torch's exporters.
    """
    with _turn:
        log = io.StringIO()
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        plain = [x for logger in loggers for x in getattr(logger, "handlers", ()) if type(x) is logging.StreamHandler]
        handlers = {x: x.stream for x in plain if not getattr(x.stream, "closed", False)}

        def divert(stream: Any) -> Any:
            return _Diverted(stream, log, stderr if echo else None)

        stderr = sys.stderr
        with warnings.catch_warnings(), redirect_stdout(divert(sys.stdout)), redirect_stderr(divert(stderr)):
            warnings.filters = [entry for entry in warnings.filters if entry[0] != "error"]  # they are not the user's
            warnings.showwarning = lambda *warning: print(warnings.formatwarning(*warning[:4]), end="", file=sys.stderr)
            for handler, stream in handlers.items():
                handler.setStream(divert(stream))
            try:
                yield log
            finally:
                for handler, stream in handlers.items():
                    handler.setStream(stream)
