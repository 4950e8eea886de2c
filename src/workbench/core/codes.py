"""What kind of failure or note a sentence reports. Code branches on these, and never on the wording.

They are saved in reports, so a value keeps its meaning in later releases.
"""

from enum import StrEnum, auto


class Code(StrEnum):
    # Why a trial gave no outputs.
    UNAVAILABLE = auto()
    UNSUPPORTED = auto()
    NO_KERNEL = auto()
    NO_TRANSLATION = auto()
    DATA_DEPENDENT = auto()
    OVERFLOW = auto()
    NO_CALIBRATION_RANGE = auto()
    GPU_ERROR = auto()
    OUT_OF_MEMORY = auto()
    TIMED_OUT = auto()
    CRASHED = auto()
    ERROR = auto()
    PRECISION_NOT_RUN = auto()
    CANNOT_WRITE = auto()  # to a path that the user chose
    TEMPORARY_FOLDER_FULL = auto()
    # Why its outputs differ, or are unchecked.
    MISMATCHED_OUTPUTS = auto()  # in structure, shape or dtype
    NOT_FINITE = auto()
    OUT_OF_TOLERANCE = auto()
    METRIC_DROP = auto()
    DIVERGENCE = auto()
    CACHE_FAULT = auto()
    PADDING_FAULT = auto()
    WRONG_TOKENIZER = auto()
    WRONG_TEMPLATE = auto()
    WRONG_SETTING = auto()
    CHANGES_WHEN_WARM = auto()
    NO_REFERENCE = auto()
    RANDOM_REFERENCE = auto()
    NO_EVIDENCE = auto()
    NOT_AS_GENERATE = auto()
    TOO_FEW_ITEMS = auto()
    NOT_HELD_OUT = auto()
    LOST_CLASS = auto()
    # Notes on the model, the inputs and the reference.
    ORIGIN = auto()
    TRAIN_MODE = auto()
    KEEPS_STATE = auto()
    WRITES_TO_INPUT = auto()
    IMPORTED_FROM_DISK = auto()
    RANDOM_INPUTS = auto()
    CONVERTED_INPUT = auto()
    SKIPPED_INPUT = auto()
    CLASS_ORDER = auto()
    NO_TASK = auto()
    OWN_REFERENCE = auto()
    UNPAIRED_OUTPUTS = auto()
    CONVERTED_OUTPUT = auto()
    REFERENCE_ON_CPU = auto()
    PROMPTS = auto()
    INSIDE_AUTOCAST = auto()
    # Notes on a build and its run.
    CALIBRATION = auto()
    OTHER_PRECISION = auto()
    RAN_AS_SAVED = auto()
    FROZEN_VALUE = auto()
    GRAPH_BREAKS = auto()
    UNFUSED_ATTENTION = auto()
    CUDA_GRAPH = auto()
    NO_CUDA_GRAPH = auto()
    COPIED_INPUT = auto()
    BUILT_TOGETHER = auto()
    NOISY_TIMING = auto()
    TRACED_EXPORT = auto()
    NUMERIC_FAULT = auto()
    TASK_REMARK = auto()
    WEIGHT_FORMATS = auto()
    CHECKPOINT_ROUNDING = auto()
    # Regressions, beside METRIC_DROP and OTHER_PRECISION.
    NO_LONGER_AGREES = auto()
    VANISHED = auto()
    SLOWER = auto()
    COULD_NOT_TELL = auto()
    NOT_COMPARABLE = auto()


class Note(str):
    """A sentence with its `code`."""

    code: str

    def __new__(cls, text: str, code: str = "") -> "Note":
        note = super().__new__(cls, text)
        note.code = code
        return note


def code_of(note: str) -> str:
    """Return a note's code. A note from a user's own backend, or from a report of format 1, has an empty one."""
    return getattr(note, "code", "")
