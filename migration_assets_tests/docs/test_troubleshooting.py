"""The messages that docs/troubleshooting.md quotes are still in the source."""

import ast
import re

from migration_assets_tests.docs.samples import ROOT


def literal_text(node):
    """Returns a string's text, with `…` for each value that an f-string inserts."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(literal_text, node.values))
    return str(node.value) if isinstance(node, ast.Constant) else "…"


def strings_in(node):
    """Yields the text of every string but docstrings, which no user sees."""
    if isinstance(node, ast.JoinedStr | ast.Constant):
        yield literal_text(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def test_every_quoted_message_is_in_the_source():
    messages = "\n".join(
        text
        for file in (ROOT / "migration_assets").rglob("*.py")
        for text in strings_in(ast.parse(file.read_text(encoding="utf-8")))
    )
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quotes = re.findall(r"^> (.+)", page, re.MULTILINE)
    assert quotes
    patterns = {quote: ".*".join(map(re.escape, quote.split("…"))) for quote in quotes}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, messages)] == []
