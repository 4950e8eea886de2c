"""The errors that a user can cause, and how any error is put into one line."""

import importlib.util
import re
from collections.abc import Callable, Iterable


class WorkbenchError(Exception):
    """The base class of every error that a user can cause."""

    def __init__(self, *message: object, code: str = "") -> None:
        super().__init__(*message)
        self.code = code  # a `Code`, where the error's class and its cause do not tell

    @property
    def _render_traceback_(self) -> Callable[[], list[str]]:
        """IPython shows the message alone, unless the user's own code may be the cause."""
        if self.__cause__:
            raise AttributeError
        return lambda: [f"{type(self).__name__}: {self}", *getattr(self, "__notes__", ())]


class InputError(WorkbenchError):
    """An input does not fit the model or the engine."""


class Unsupported(WorkbenchError):
    """A backend cannot take this model or precision."""


class Unavailable(WorkbenchError):
    """A runtime or a device is missing here; the message says what to install."""


class Cancelled(WorkbenchError):
    """The user stopped the work."""


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Return the start of an error's message, without colours or line breaks."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())
    if isinstance(error, BaseException) and not isinstance(error, WorkbenchError):
        if "Traceback of TorchScript" in text:  # the cause comes last, after a listing of the code
            text = str(error).strip().splitlines()[-1]
        else:
            text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) > limit:  # Long folders go first, so that a file's name is not what is cut off.
        text = re.sub(r"(?<![\w:/])/[^\s'\"]{40,}/", "…/", text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def root_cause(error: BaseException) -> BaseException:
    """Return the error that started a chain. Exporters wrap it in pages of advice."""
    return root_cause(error.__cause__) if error.__cause__ else error


def unknown(what: str, given: object, choices: Iterable[str]) -> WorkbenchError:
    return WorkbenchError(f"Unknown {what} {given!r}. Choose from: {', '.join(choices)}.")


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Unavailable(f"{module} is not installed. Install the extra {extra!r}, or: pip install {module}")
