"""How figures and counts are written, in every table and sentence."""


def figure(value: float | None, layout: str = ".3g") -> str:
    """Format a figure. One in the thousands or millions is written out, and a missing one is left blank."""
    if value is None:
        return ""
    text = format(value, layout)
    return f"{value:,.0f}" if "e+" in text and abs(value) < 1e9 else text


def signed(share: float) -> str:
    """Write a change as a percentage with its sign, such as "+0.25%". No change at all has no sign."""
    return f"{share:+.2%}" if share else "0.00%"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def qualified(text: str, *remarks: str) -> str:
    """Add those of the remarks that are not empty, in parentheses."""
    given = "; ".join(filter(None, remarks))
    return f"{text} ({given})" if given else text


def failure_line(problems: list[str], noun: str) -> str:
    """Return the last line of a check, which is empty if it passed."""
    if not problems:
        return ""
    line = f"FAILED: {problems[0].rstrip('.')}."
    if len(problems) > 1:
        line += f" That is the first of {counted(len(problems), noun)}."
    return line
