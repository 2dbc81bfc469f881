"""The manual's examples, for tests to run."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def code_blocks(page, language=None):
    """Return the fenced blocks of `page`, a path from the project's root, in order."""
    tokens = MarkdownIt().parse((ROOT / page).read_text())
    return [
        token.content
        for token in tokens
        if token.type == "fence" and language in (None, token.info.partition(" ")[0])
    ]


def code_block(page, containing, language=None):
    """Return the one fenced block of `page` that has the text `containing`."""
    found = [block for block in code_blocks(page, language) if containing in block]
    assert len(found) == 1, f"{page} has {len(found)} blocks with {containing!r}"
    return found[0]
