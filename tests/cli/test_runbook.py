import re
import shlex

import pytest
import typer.main

from outbox.relay.cli import app
from tests.rig.docs import ROOT, code_blocks


@pytest.mark.parametrize("page", ["docs/runbook.md", "docs/cli.md"])
def test_every_command_in_the_page_parses(page):
    lines = [line for block in code_blocks(page, "sh") for line in block.splitlines()]
    assert lines
    for line in lines:
        program, *words = shlex.split(line)
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context(program, words).args == []


def test_the_runbooks_links_to_itself_lead_to_headings():
    page = (ROOT / "docs/runbook.md").read_text()
    headings = {title.lower().replace(" ", "-") for title in re.findall(r"(?m)^## (.+)", page)}
    assert set(re.findall(r"\]\(#([\w-]+)\)", page)) == headings
