"""Boxes in which a reader names or uploads the model, its data and its original, and says how to judge them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.core import disk_space
from workbench.core.errors import InputError
from workbench.inputs.datasets.tables import SUFFIXES as TABLE_SUFFIXES
from workbench.inputs.prompting import is_for_decoding
from workbench.judging.tasks import TASKS
from workbench.loaders.model import Model
from workbench.views import panel
from workbench.views.explorer import request
from workbench.views.explorer.memory import CellMemory
from workbench.views.explorer.session import Session
from workbench.views.interruptible import interruptible

_FILES = {  # name: label, hint
    "model": ("Model", "a file, file.py:name or hf://owner/name"),
    "data": ("Data", "a file or folder; empty: random"),
    "reference": ("Original", "empty: the model itself"),
    "calibration": ("Calibration", "other data; empty: part of the data"),
    "more_inputs": ("More inputs", "a pattern, such as calls/*.npz"),
}
_WORDS = {
    "feedback": ("Feedback", "state=1"),
    "columns": ("Input columns", "empty: guess"),
    "label": ("Label column", f"empty: guess; or {request.NO_LABELS}"),
    "group": ("Group column", ""),
    "limit": ("Limit", "all items"),
    "max_drop": ("Max drop", "such as 1%"),
    "max_kl": ("Max KL", "such as 0.05"),
    "new_tokens": ("New tokens", "64"),
}
_WEIGHT_FILES = (".data", ".onnx_data", ".bin", ".weights")
_MOST_KEPT = 4  # sessions, each of which holds its model


class Sources(widgets.VBox):
    """It holds the session that was loaded last. A few earlier ones come back if the boxes name them again."""

    def __init__(self, model: Any, session: Session, guarded: Callable[[Any], object], *, choose: bool) -> None:
        self.session, self._guarded = session, guarded
        self._given = session.settings | {"model": model, "data": session.data}
        self.boxes: dict[str, Any] = {name: panel.text_box(*x, is_path=True) for name, x in _FILES.items()}
        self.boxes |= {name: panel.text_box(*x, width=200) for name, x in _WORDS.items()}
        tasks = dict.fromkeys([*TASKS, request.text_for(self._given.get("task"))])
        self.boxes["task"] = panel.picker("Task", [("the model's own", ""), *((x, x) for x in tasks if x)], "")
        self.boxes["decode"] = panel.checkbox("Generate from the data", is_for_decoding(session.data))
        self.boxes["chat"] = panel.checkbox("Chat template")
        for name, value in self._given.items():
            if name in self.boxes:
                self.boxes[name].value = (request.feedback_text if name == "feedback" else request.text_for)(value)
        self._first = self._loaded = self.texts
        self._sessions = {str(self._first): session} if session.has_model else {}
        self.memory = CellMemory(self._first if session.has_model else None, wanted=choose)
        for name in ("model", "data"):
            self.boxes[name].observe(self._follow_subject, "value")
        self._recall(self.memory.kept.get("boxes", {}))

        self.recipe = panel.text_box("Recipe", "a recipe's .json, to pick as the precision", is_path=True)
        self.uploads = {name: widgets.FileUpload(multiple=True, description="") for name in _FILES}
        self.place, self.more_button = panel.MessagePlace(), widgets.ToggleButton(description="More")
        self.more_button.tooltip = "Calibration, columns, task, limits, feedback, prompts and recipes"
        self.more_button.layout.width = "70px"
        self.reset_button = panel.button("Reset", self._reset, tooltip="Go back to what the cell names")
        self._more = widgets.VBox(self._further_rows())
        self.more_button.observe(lambda change: panel.offer(self._more, change.new), "value")
        panel.offer(self._more, False)
        main = [panel.row(*map(self._with_upload, ("model", "data", "reference")))] if choose else []
        super().__init__([*main, self._more, self.place])

    def _further_rows(self) -> list[widgets.HBox]:
        def row(*names: str) -> list[widgets.Widget]:
            return [self.boxes[name] for name in names]

        return [
            panel.row(self._with_upload("calibration"), self._with_upload("more_inputs"), *row("feedback")),
            panel.row(*row("columns", "label", "group", "limit")),
            panel.row(*row("task", "max_drop"), self.recipe),
            panel.row(*row("decode", "chat", "new_tokens", "max_kl"), self.reset_button),
        ]

    def _with_upload(self, name: str) -> widgets.HBox:
        upload, box = self.uploads[name], self.boxes[name]
        upload.tooltip, upload.layout = f"Upload: {box.description.lower()}", {"width": "34px", "flex": "none"}
        upload.observe(lambda _: self._guarded(functools.partial(self._store, name)), "value")
        return widgets.HBox([box, upload], layout={"flex": "1 1 290px", "min_width": "0"})

    @property
    def texts(self) -> request.Texts:
        return {name: panel.typed(x) if isinstance(x, widgets.Text) else x.value for name, x in self.boxes.items()}

    @property
    def are_loaded(self) -> bool:
        return self.session.has_model and self.texts == self._loaded

    def load(self) -> None:
        """Load what the boxes name. If that fails or is cancelled, the present session stays."""
        texts = self.texts
        session = self._sessions.get(str(texts))
        try:
            if session is None:
                step = f"loading {request.name_of(texts['model'])}"
                session = interruptible(step, lambda: self._new_session(texts))
                session.comparison(session.model.device or "cpu")  # checks the data
        except InputError:
            self.more_button.value |= Path(texts["data"]).suffix.lower() in TABLE_SUFFIXES  # to name its columns
            raise
        session.baseline = self.session.baseline
        earlier = [(key, x) for key, x in self._sessions.items() if x is not session and x.has_results]
        self._sessions = dict([*earlier, (str(texts), session)][-_MOST_KEPT:])
        self.session, self._loaded = session, texts

    def _new_session(self, texts: request.Texts) -> Session:
        is_same_model = self.session.has_model and texts["model"] == self._loaded["model"]
        loaded: Model | None = self.session.model if is_same_model else None
        return request.session_for(texts, self._first, self._given, loaded)

    def _recall(self, texts: request.Texts) -> None:
        """An object of the notebook cannot be recalled, and neither can a task that is no longer registered."""
        for name, box in self.boxes.items():
            text = texts.get(name, box.value)
            is_offered = name != "task" or text in dict(box.options).values()
            if is_offered and not str(text).endswith(request.FROM_THE_NOTEBOOK):
                box.value = text

    def _reset(self) -> None:
        for name, text in self._first.items():
            self.boxes[name].value = text

    def _follow_subject(self, _: object) -> None:
        """The notebook's own calibration and further inputs go only with its own model and data."""
        is_own = all(self.texts[name] == self._first[name] for name in ("model", "data"))
        for name in ("calibration", "more_inputs"):
            box, first = self.boxes[name], self._first[name]
            if first.endswith(request.FROM_THE_NOTEBOOK) and box.value in ("", first):
                box.value = first if is_own else ""

    def _store(self, name: str) -> None:
        """Several files are a model with its weights, a table with its pictures, further calls, or a folder."""
        if not (uploaded := self.uploads[name].value):
            return
        folder = self.memory.upload_folder()
        paths = [folder / Path(file["name"]).name for file in uploaded]
        with disk_space.naming_a_full_folder():
            for path, file in zip(paths, uploaded, strict=True):
                path.write_bytes(file["content"])
        indexes = (*TABLE_SUFFIXES, ".json") if name in ("data", "calibration") else ()
        tables = [path for path in paths if path.suffix.lower() in indexes]
        main = tables or [path for path in paths if path.suffix.lower() not in _WEIGHT_FILES] or paths
        source = str(main[0] if len(main) == 1 else folder / "*" if name == "more_inputs" else folder)
        self.boxes[name].value = f"{source}:" if main[0].suffix == ".py" else source  # The reader adds a name.
