"""What the Explorer's Save buttons and methods write, for one choice of a backend, a precision and a device."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from workbench.comparison import saving
from workbench.comparison.compare import Comparison
from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.reports.optimization import Optimization
from workbench.reports.result import Result
from workbench.shipping import bundle
from workbench.views.explorer.session import Key, Session
from workbench.views.interruptible import interruptible


class Saver:
    """`current` returns the session and the choice. It refuses if the results are not of what the boxes name."""

    def __init__(self, current: Callable[[], tuple[Session, Key]]) -> None:
        self._current = current

    def report(self, path: files.PathLike) -> Path:
        session, key = self._current()
        if not (report := session.reports.get(key[2])):
            raise WorkbenchError("There are no results yet: press Run.")
        return replace(report, findings=session.findings(key[2])).save(path)

    def engine(self, path: files.PathLike) -> Path:
        return saving.save_engine(*self._built(), path)

    def bundle(self, folder: files.PathLike) -> Path:
        return bundle.save(*self._built(), folder)

    @property
    def for_buttons(self) -> dict[str, Callable[[Path], str]]:
        """For each row, a function that saves and returns what to tell the reader."""
        return {
            "report": lambda path: f"Saved {self.report(path)}",
            "engine": self._write_engine,
            "bundle": lambda folder: f"Saved the bundle in {self.bundle(folder)}",
            "corrected": self._write_correction,
            "best": lambda folder: f"Saved the bundle in {self._best().save_bundle(folder)}",
            "findings": lambda path: f"Saved {self._best().save_report(path)}",
        }

    def _write_engine(self, path: Path) -> str:
        comparison, result = self._built()
        warning, saved = (
            saving.write_engine(comparison, result, path),
            f"Saved {self._name(result)}, which {result.label},",
        )
        return f"{saved} as {path}. {warning}" if warning else f"{saved} as {path}"

    def _name(self, result: Result) -> str:
        session, key = self._current()
        return "the mended file" if session.mended(key) else result.name

    def _write_correction(self, path: Path) -> str:
        session, key = self._current()
        if not (why := session.explanations.get(key)):
            raise WorkbenchError("This choice has no explanation to apply: press Explain.")
        correction = interruptible("applying the remedies", why.correct)
        return f"Saved {correction.save(path)}. {correction.result!r}"

    def _built(self) -> tuple[Comparison, Result]:
        session, key = self._current()
        if (mended := session.mended(key)) and mended.comparison:
            return mended.comparison, mended.result
        if result := session.engine_result(key):
            return session.comparison(key[2]), result
        if failed := session.result(key):
            raise WorkbenchError(f"There is no engine to save. {failed!r}")
        raise WorkbenchError("This choice has not run, so it has no engine: press Run.")

    def _best(self) -> Optimization:
        session, key = self._current()
        if best := session.optimizations.get(key[2]):
            return best
        raise WorkbenchError("There has been no search for this model and data: press Optimize.")
