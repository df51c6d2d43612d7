import ast

import pytest

from lockstep._base.diagnostics import Caution, Finding, Note, Undecided
from lockstep._render.sentences import TEMPLATES, sentence
from support import ROOT

KINDS = [kind for group in (Finding, Undecided, Caution, Note) for kind in group]


def test_each_kind_has_a_name_of_its_own_and_a_sentence():
    assert sorted(KINDS) == sorted(TEMPLATES)


def test_each_kind_is_used():
    used = set()
    for path in (ROOT / "orchestrator").rglob("*.py"):
        if path.parent.name != "_render":
            nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
            used |= {node.attr for node in nodes}
    assert {kind.name for kind in KINDS} - used == set()


@pytest.mark.parametrize("name", ["{output}", "a|b", "a?b", "{0.__class__}"])
def test_a_name_stays_text(name):
    found = Caution.FIXED_SIZE.of(name, sizes={name: 3}, reason=name)
    assert sentence(found) == f"the model of {name} declares a symbolic size, but accepts only {name}=3 ({name})"


def test_the_manual_lists_every_warning():
    manual = (ROOT / "docs/reference/verdicts.md").read_text()
    assert [kind for kind in Caution if f"`{kind}`" not in manual] == []
