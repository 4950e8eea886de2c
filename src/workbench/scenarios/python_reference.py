"""Texts for a search model: sentences of the language reference that ships with Python, for `help()`."""

import random
import re
from pydoc_data.topics import topics

_WORDS = range(8, 25)  # in a sentence
_PROSE = re.compile(r"[A-Z][\w ,'’\"()-]+\.")  # which leaves out code, tables and grammar


def sentences(count: int) -> list[str]:
    """Return this many different sentences, in a fixed random order."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = {sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) ", paragraph)}
    prose = sorted(x for x in found if _PROSE.fullmatch(x) and len(x.split()) in _WORDS)
    random.Random(0).shuffle(prose)
    return prose[:count]
