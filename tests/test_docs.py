"""The manual's examples run, and it covers the public names."""

import re

import pytest

import asyncrl
from tests.toys import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    for example in examples(page):
        assert run_script(tmp_path, example).strip()


def test_an_excerpt_is_from_code_that_the_tests_run():
    files = [*(ROOT / "docs/examples").glob("*.py"), *(ROOT / "tests").rglob("*.py")]
    run = {line.strip() for file in files for line in file.read_text().splitlines()}
    manual = "".join(page.read_text() for page in PAGES)
    for excerpt in re.findall(r"^```py\n(.*?)^```", manual, re.DOTALL | re.MULTILINE):
        assert {line.strip() for line in excerpt.splitlines() if not line.startswith("#")} <= run


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in asyncrl.__all__ if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
