"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from asyncrl.cli.train import make_trainer, read_settings
from tests.toys import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    for example in examples(page):
        assert run_script(tmp_path, example).strip()


@pytest.mark.parametrize("file", sorted(ROOT.glob("docs/presets/*")), ids=lambda file: file.stem)
def test_a_preset_is_a_configuration_of_its_algorithm(file):
    settings = read_settings(None, file)
    make_trainer(settings)
    assert file.stem == f"{settings['algo']}-{settings['env'].partition('-')[0].lower()}"


def test_an_excerpt_is_from_code_that_the_tests_run():
    files = [*(ROOT / "docs/examples").glob("*.py"), *(ROOT / "tests").rglob("*.py")]
    run = {line.strip() for file in files for line in file.read_text().splitlines()}
    manual = "".join(page.read_text() for page in PAGES)
    for excerpt in re.findall(r"^```py\n(.*?)^```", manual, re.DOTALL | re.MULTILINE):
        assert {line.strip() for line in excerpt.splitlines() if not line.startswith("#")} <= run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
