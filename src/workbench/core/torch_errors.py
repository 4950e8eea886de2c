"""The one place where torch's error messages are read."""

import re

from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError, one_line, root_cause

_NO_TRANSLATION = r"No ONNX function found for <OpOverload\(op='([\w.]+)'"
_PATTERNS = {  # the first that matches counts
    Code.OUT_OF_MEMORY: "allocate memory|CUDA out of memory",
    Code.NO_KERNEL: "not implemented for '",
    Code.DATA_DEPENDENT: "(?i)data-dependent",
    Code.NO_TRANSLATION: _NO_TRANSLATION,
    Code.OVERFLOW: "without overflow",
    Code.GPU_ERROR: "(?i)cuda|cublas|cudnn|same device",
}


def code_in(message: str) -> str:
    return next((code for code, pattern in _PATTERNS.items() if re.search(pattern, message)), "")


def error_code(error: BaseException) -> str:
    """Return the first code that the error or one of its causes points to, or an empty text."""
    if isinstance(error, MemoryError):
        return Code.OUT_OF_MEMORY
    if isinstance(error, WorkbenchError):
        return error.code or (error_code(error.__cause__) if error.__cause__ else "")
    return code_in(str(root_cause(error))) or code_in(str(error))


def converter_reason(error: BaseException) -> str:
    """Return the operator or the line that an exporter stopped at, without its pages of advice."""
    cause = root_cause(error)
    if error_code(error) == Code.DATA_DEPENDENT:
        return "its control flow or a size depends on a tensor's values"
    if operator := re.search(_NO_TRANSLATION, f"{error}{cause}"):
        return f"there is no translation of the operator {operator[1]}"
    if operator := re.search(r"target=torch\.ops\.([\w.]+)", str(error.__cause__)):
        return f"at {operator[1]}: {one_line(cause)}"
    return one_line(cause)


def last_words(log: str) -> list[str]:
    """Find the last uncaught C++ exception or failed assertion in the log of a process that crashed."""
    lines = log.partition("Fatal Python error")[0].splitlines()
    return [line for line in lines if "what():" in line or "Assert" in line][-1:]
