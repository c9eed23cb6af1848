"""The manual's links lead somewhere, and it agrees with the product about names."""

import re

import click
import pytest

import remote
from remote import cli
from remote.client.cluster import phases
from tests.support.machine import CHECKOUT

README = CHECKOUT / "README.md"
MANUAL = sorted(CHECKOUT.glob("docs/*.md"))
PAGES = [README, CHECKOUT / "CONTRIBUTING.md", *MANUAL, *sorted(CHECKOUT.glob("examples/*/README.md"))]
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def command_lines(page):
    """The words after each `xparl` that begins a command, up to a `--`. "xparl missing" is a message."""
    code = [*BLOCK.findall(page.read_text()), *re.findall(r"`([^`]+)`", prose(page))]
    for line in re.findall(r"(?:^|[$|/(] *)xparl (?!missing)([a-z][^\n#|)]*)", "\n".join(code), re.MULTILINE):
        yield line.partition(" -- ")[0].split()


def flags_of(words):
    """None if there is no such command."""
    command = cli.xparl
    for word in words:
        if isinstance(command, click.Group) and word[0].islower():
            command = command.get_command(click.Context(command), word)
    return command and {flag for param in command.params for flag in param.opts}


@each_page
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = [link for link, to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert not broken


@each_page
def test_every_command_that_is_shown_exists_with_its_flags(page):
    for words in command_lines(page):
        flags = flags_of(words)
        assert flags is not None and {word for word in words if word.startswith("--")} <= flags, words


@each_page
def test_every_make_target_that_is_named_exists(page):
    targets = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?=`| +#)", page.read_text(), re.MULTILINE)) <= set(targets)


@each_page
def test_every_path_in_the_source_that_is_named_exists(page):
    paths = re.findall(r"[` ]((?:remote|tests|benchmarks)/[\w/.]*(?:\.py|/))[` ]", page.read_text())
    assert not [path for path in paths if not (CHECKOUT / path).exists()]


def test_the_map_has_every_package():
    packages = {path.parent.name for path in CHECKOUT.glob("remote/*/__init__.py")}
    rows = re.findall(r"^\| (`.*?`) \|", (CHECKOUT / "CONTRIBUTING.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(rows))) == packages


def test_the_diagram_of_a_handle_is_its_table_of_transitions():
    drawn = re.findall(r"([A-Z]\w+) --> (\w+): (.*)", (CHECKOUT / "docs/design.md").read_text())
    assert drawn == [
        (before.__name__, after.__name__, when)
        for before, following in phases.TRANSITIONS.items()
        for after, when in following.items()
        if after is not phases.Ended
    ]


def test_the_readme_leads_to_every_page():
    assert set(MANUAL) <= {to for _, to, _ in links(README)}


def test_every_command_is_in_the_manual():
    spans = " ".join(page.read_text() for page in MANUAL)
    names = cli.xparl.list_commands(click.Context(cli.xparl))
    assert not [name for name in names if not re.search(rf"(`|xparl ){name}\b", spans)]


def test_every_public_name_is_in_the_reference():
    reference = (CHECKOUT / "docs/reference.md").read_text()
    errors = [name for name, value in vars(remote.exceptions).items() if Exception in getattr(value, "__mro__", ())]
    assert not [name for name in [*remote.__all__, *errors] if not re.search(rf"`(remote\.)?{name}\b", reference)]
