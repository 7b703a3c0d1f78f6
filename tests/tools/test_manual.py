"""The manual's links and code. docs/contributing.md says how each kind of block is checked."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import harness
import programs
import pytest

from rankgroups._tools import cli

ROOT = harness.ROOT
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^(?:<!-- ([^\n:]*): ([^\n]*) -->\n)?```(\w+)\n(.*?)^```", re.M | re.S)


class Block(NamedTuple):
    mark: str
    argument: str
    language: str
    code: str


def blocks(wanted):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(map(Block._make, FENCE.findall(page.read_text())))
        if wanted(block)
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^)]+)\)", prose(page))
    return [link.partition("#")[::2] for link in found if not link.startswith("https://")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert {ROOT / path for path, _ in links(ROOT / "README.md")} >= {*PAGES} - {ROOT / "README.md"}


def test_every_block_is_of_a_kind_that_is_checked():
    for page in PAGES:
        assert "```" not in prose(page), page
        for block in map(Block._make, FENCE.findall(page.read_text())):
            assert block.mark in ("", "file", "run", "run, fails"), block
            # The Dockerfile is run by `make test-installs`, and the last three are no code.
            kinds = ("python", "sh", "dockerfile", "text", "console", "diff")
            assert block.mark or block.language in kinds, block


@pytest.mark.parametrize("block", blocks(lambda block: block.mark == "file"))
def test_a_quoted_file_is_current(block):
    text = (ROOT / block.argument).read_text()
    assert block.code == re.sub(r'\A""".*?"""\n\n', "", text, flags=re.S)


@pytest.mark.parametrize("block", blocks(lambda own: own.language == "python" and not own.mark))
def test_python_runs_on_four_ranks(job, block):
    code = block.code

    def main(rank):
        os.chdir(ROOT)
        exec(code, {})
        harness.gather_ranks()

    job.run(4, main)


@pytest.mark.any_torch
@pytest.mark.parametrize("block", blocks(lambda block: block.mark.startswith("run")))
def test_commands_print_what_the_manual_says(block, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        # torchrun reads these. They keep tests that run at once apart, and on loopback.
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(harness.free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    shell = "import os, sys; os.chdir(sys.argv[1]); os.execvp('bash', ['bash', '-ec', sys.argv[2]])"
    result = programs.run("-c", shell, tmp_path, block.code, fresh=True, timeout=240, **env)
    output = result.stdout + result.stderr
    assert (result.returncode != 0) == block.mark.endswith("fails"), output
    assert block.argument in output


@pytest.mark.any_torch
@pytest.mark.parametrize("block", blocks(lambda block: block.language in ("sh", "console")))
def test_commands_are_well_formed(block):
    code = block.code
    if block.language == "console":
        code = "\n".join(re.findall(r"^\$ (.*)", code, re.M))
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for path in re.findall(r"\b(?:examples|scripts)/\S+", code):
        assert (ROOT / path).exists(), path
    for target in re.findall(r"^make (\S+)", code, re.M):
        subprocess.run(["make", "-n", "-C", ROOT, target], check=True, capture_output=True)
    for arguments in re.findall(r"(?:^| )rankgroups (.*)", code, re.M):
        cli._parser().parse_args(shlex.split(arguments, comments=True))


@pytest.mark.any_torch
def test_published_figures_are_the_stored_ones():
    folder = ROOT / "scripts/benchmarks"
    result = programs.run(
        folder / "publish.py", "--check", enter=lambda: sys.path.append(str(folder))
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md", "docs/choosing.md"])
def test_no_figure_is_written_by_hand(name):
    text = re.sub(r"<!-- figure .*?<!-- end -->", "", prose(ROOT / name), flags=re.S)
    assert not re.findall(r".*\d\s(?:[mµ]?s|[kMG]B|times)\b.*|.*\d%.*", text)


def test_every_variable_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "python").rglob("*.py"))
    read = set(re.findall(r'"(RANKGROUPS_[A-Z_]+)"', source)) - {"RANKGROUPS_NCCL2"}
    assert not {name for name in read if name not in (ROOT / "docs/settings.md").read_text()}
