"""What a language-model file holds beside its weights, held against its original. Logits cannot show these faults."""

import os
from dataclasses import dataclass, field
from typing import Any

from workbench.core.codes import Code, Note
from workbench.inputs.prompting.reader import PromptReader

CAUSE_BY_CODE = {
    Code.WRONG_TOKENIZER: "tokenizer",
    Code.WRONG_TEMPLATE: "chat template",
    Code.WRONG_SETTING: "settings",
}


@dataclass(frozen=True)
class LanguageOriginal:
    """The original without its weights, and the user's prompts."""

    reader: PromptReader
    config: Any  # as `Model.config` gives it
    contents: list[Any]  # the texts and conversations


@dataclass(frozen=True)
class Difference:
    code: Code
    key: str  # the entry of the file that is at fault
    sentence: str
    shown: tuple[str, ...] = ()  # lines that set the two sides beside each other
    changes: dict[str, Any] = field(default_factory=dict)  # the entries that would mend it; None removes one

    @property
    def fault(self) -> Note:
        return Note(self.sentence, self.code)


@dataclass(frozen=True)
class FileCheck:
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()  # on what could not be compared
    doubt: str = ""  # why the check did not finish


def first_difference(ours: str, theirs: str) -> tuple[str, str]:
    """Return a little of each text, from just before where they part."""
    start = max(0, len(os.path.commonprefix([ours, theirs])) - 10)
    return ours[start : start + 40], theirs[start : start + 40]
