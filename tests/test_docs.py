"""The manual's links, and the source paths that it names, lead somewhere."""

import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = ROOT / "rankguard"

FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`([^`]+)`")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
PATH = re.compile(r"[\w.*-]+(/[\w.*-]*)+")

# A page may write a path from the repository's root, or from inside the package.
ROOT_FOLDERS = {".ci", "benchmarks", "deploy", "docs", "examples", "proto", "rankguard", "tests"}
PATH_FROM_ROOT = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, ROOT_FOLDERS))})/[\w./*-]*")
PACKAGE_FOLDERS = {init.parent.name for init in PACKAGE.glob("*/__init__.py")}


def prose(page):
    return FENCED_CODE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them. A repeated heading gets a number."""
    seen = Counter()
    for heading in HEADING.findall(prose(page)):
        anchor = re.sub(r"[^\w -]", "", LINK_TARGET.sub("", heading).lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def resolves(page, target):
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    return file.exists() and (not anchor or anchor in anchors(file))


def broken_links(page):
    targets = LINK_TARGET.findall(INLINE_CODE.sub("", prose(page)))
    return [target for target in targets if "://" not in target and not resolves(page, target)]


def is_source_path(word):
    if not PATH.fullmatch(word):
        return False
    return word.endswith(".py") or word.split("/")[0] in ROOT_FOLDERS | PACKAGE_FOLDERS


def exists(path):
    return any(ROOT.glob(path)) or any(PACKAGE.glob(f"**/{path}"))


def missing_paths(page):
    words = [word for code in INLINE_CODE.findall(prose(page)) for word in code.split()]
    in_prose = filter(is_source_path, words)
    # Examples also name the reader's own files, so only a path into one of our top folders counts there.
    in_examples = [path for code in FENCED_CODE.findall(page.read_text()) for path in PATH_FROM_ROOT.findall(code)]
    return [path for path in (*in_prose, *in_examples) if not exists(path)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    assert missing_paths(page) == []


def test_the_state_machines_are_drawn_from_the_current_tables():
    page = runpy.run_path(str(ROOT / "docs/state_machines_page.py"))["page"]
    assert (ROOT / "docs/state-machines.md").read_text() == page(), "run make docs"


def test_the_checks_find_what_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `job`'s end\n"
        "[good](#the-jobs-end) [also good](page.md#the-jobs-end) [outside](https://example.org)\n"
        "[no page](gone.md) [no heading](page.md#gone) [in code](#a-comment)\n"
        "```sh\n# A comment\nrun --config=deploy/gone.yaml examples/gpt.py my/train.py\n```\n"
        "`rankguard/errors.py` `worker/` `ckpt/latest` `python examples/gone.py` `worker/gone/`\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#gone", "#a-comment"]
    assert missing_paths(page) == ["examples/gone.py", "worker/gone/", "deploy/gone.yaml"]
