"""The manual names only what exists, and its front page runs."""

import re

import pytest
from sqlalchemy import Column, Integer, create_engine
from sqlalchemy.orm import DeclarativeBase, Session

from tests.rig.docs import code_block
from tests.rig.relays import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if page.name not in readme] == []


def test_every_test_that_the_guarantees_name_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert len(named) > 20
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_the_readmes_example_and_the_designs_query_run(db, sql):
    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id = Column(Integer, primary_key=True)

    engine = create_engine(db.replace("postgresql://", "postgresql+psycopg://"))
    Base.metadata.create_all(engine)
    names = {"Session": Session, "engine": engine, "order": Order(id=7)}
    exec(code_block("README.md", "outbox.emit"), names)
    engine.dispose()
    [row] = sql.execute(code_block("docs/design.md", "FROM outbox.event_state"))
    assert row[1:] == ("orders", "7", None, "unrouted", None)
