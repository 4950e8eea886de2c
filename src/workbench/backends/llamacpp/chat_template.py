"""A file's chat template, which is a stranger's program. It runs in a worker, in Jinja's sandbox, for a short time."""

import sys
import time
from types import FrameType
from typing import Any

from workbench.backends.decoding.file_check import Difference, LanguageOriginal, first_difference
from workbench.backends.llamacpp.entries import TOKENS, Entries
from workbench.core import progress
from workbench.core.codes import Code
from workbench.core.errors import InputError, one_line

TEMPLATE = "tokenizer.chat_template"
Messages = list[dict[str, Any]]
_SECONDS = 2  # of processor time, for one conversation; a real template takes a millisecond
_USER, _ASSISTANT = {"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Green."}
_PROBES: list[Messages] = [
    [_USER],
    [{"role": "system", "content": "Answer briefly."}, _USER],
    [_USER, _ASSISTANT, {"role": "user", "content": " And another?\n"}],
]


class _TooLong(BaseException):
    """Jinja lets this pass, where it would rewrite an ordinary error."""


def special_text(entries: Entries, name: str) -> str:
    """Return the text of the file's "bos" or "eos" token, which is empty if it has none."""
    number, tokens = entries.get(f"tokenizer.ggml.{name}_token_id"), entries.get(TOKENS, ())
    return tokens[number] if isinstance(number, int) and 0 <= number < len(tokens) else ""


def render(entries: Entries, messages: Messages, *, for_an_answer: bool = True) -> str:
    """Render as transformers does, in its sandbox, with the file's own special tokens."""
    from transformers.utils.chat_template_utils import render_jinja_template

    specials = {f"{name}_token": special_text(entries, name) for name in ("bos", "eos")}
    deadline = time.thread_time() + _SECONDS

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.thread_time() > deadline:
            raise _TooLong
        return watch

    progress.step("running the file's chat template")
    earlier = sys.gettrace()
    sys.settrace(watch)
    try:
        settings = {"chat_template": entries[TEMPLATE], "add_generation_prompt": for_an_answer}
        return render_jinja_template([messages], **settings, **specials)[0][0]
    except _TooLong:
        raise InputError(f"the file's chat template does not end: it was stopped after {_SECONDS} s") from None
    except Exception as error:
        raise InputError(f"the file's chat template raises {one_line(error, 200)}") from None
    finally:
        sys.settrace(earlier)


def template_of(tokenizer: Any) -> str | None:
    """A tokenizer may have several templates by name."""
    template = getattr(tokenizer, "chat_template", None)
    return (template.get("default") if isinstance(template, dict) else template) or None


def differences(entries: Entries, original: LanguageOriginal) -> list[Difference]:
    tokenizer = original.reader.tokenizer
    if not (wanted := template_of(tokenizer)):
        return []
    if not entries.get(TEMPLATE):
        sentence = "it has no chat template, and the original has one"
        return [Difference(Code.WRONG_TEMPLATE, TEMPLATE, sentence, changes={TEMPLATE: wanted})]
    # A file with the original's template can differ only by its special tokens, which the other checks report.
    if entries[TEMPLATE] == wanted:
        return []
    # llama.cpp puts its first token before the prompt exactly once, whether or not the template has it.
    first = special_text(entries, "bos") if entries.get("tokenizer.ggml.add_bos_token") else ""
    conversations = [x for x in original.contents if not isinstance(x, str)]
    for messages in [*conversations, *_PROBES]:
        try:
            theirs = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception:  # Some templates refuse a system message.
            continue
        try:
            ours = render(entries, messages)
        except InputError as error:
            return [Difference(Code.WRONG_TEMPLATE, TEMPLATE, str(error), changes={TEMPLATE: wanted})]
        if ours.removeprefix(first) != theirs.removeprefix(first):
            here, there = first_difference(ours, theirs)
            sentence = f"its chat template writes {here!r} where the original's writes {there!r}"
            shown = f"file:     {ours[:2000]!r}", f"original: {theirs[:2000]!r}"
            return [Difference(Code.WRONG_TEMPLATE, TEMPLATE, sentence, shown, {TEMPLATE: wanted})]
    return []
