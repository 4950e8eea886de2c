"""The manual's examples run as a reader would run them, and its links lead somewhere."""

import contextlib
import io
import re
import shlex
import subprocess
import sys

import pytest
from models import ROOT

import workbench as wb
from workbench import cli
from workbench.reports.explanation import CAUSES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FIRST_GUIDE = ROOT / "docs/guides/check-a-model.md"
# The part of a shown line that is the same on any machine.
STABLE_OUTPUT = re.compile(r"^(?:\w+ +\w+ +(?:agrees|differs)|(?:Culprit|Cause|Kept in fp32):.*|No regression\.)", re.M)


def examples(page):
    """Return each block of code or commands as (language, text), unless it downloads a model or starts a server."""
    blocks = re.findall(r"```(python|console|sh)\n(.*?)```", page.read_text(), flags=re.DOTALL)
    return [(language, text) for language, text in blocks if language == "python" or commands(text)]


def commands(text):
    lines = re.findall(r"^(?:\$ )?((?:workbench|papermill) .*)", text.replace("\\\n", ""), flags=re.M)
    return [shlex.split(line) for line in lines if "hf://" not in line and not starts_a_server(line)]


def starts_a_server(command):
    return command.startswith("workbench lab") and "--copy-only" not in command


def file_name(text):
    """A Python block that starts with a comment such as `# model.py` is a file for the reader to save."""
    match = re.match(r"# (\w+\.py)\n", text)
    return match and match[1]


def run_commands(text):
    expected_exit = 1 if "differs" in text else 0
    output = io.StringIO()  # capsys would close its streams, which logging handlers made during the test still hold
    for program, *arguments in commands(text):
        if program == "workbench":
            with contextlib.redirect_stdout(output):
                assert cli.main(arguments) == expected_exit
        else:
            subprocess.run([sys.executable, "-m", program, *arguments], check=True)
    printed = " ".join(output.getvalue().split())
    for shown in STABLE_OUTPUT.findall(text):
        assert " ".join(shown.split()) in printed


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A folder with the first guide's model.py, which the other guides use."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    (tmp_path / "model.py").write_text(examples(FIRST_GUIDE)[0][1])
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_examples_run(page, readers_folder):
    names = {"__name__": "example"}
    for language, text in examples(page):
        if language != "python":
            run_commands(text)
        elif name := file_name(text):
            (readers_folder / name).write_text(text)
        else:
            exec(compile(text, str(page), "exec"), names)
    if "papermill checks" in page.read_text():
        assert "Ran: onnxruntime" in (readers_folder / "checked.ipynb").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_the_source_names_only_pages_that_exist():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert [path for path in re.findall(r"docs/[\w/-]+\.md", source) if not (ROOT / path).exists()] == []


def test_public_names_and_causes_are_all_there():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in wb.__all__ + wb.inputs.__all__ + list(CAUSES) if name not in text] == []
    assert all(getattr(wb, name) for name in wb.__all__)
