"""Keeps the troubleshooting page in step with the messages of set-up, calls and the doctor."""

import ast
import re
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PARTS = ("cuda", "engines", "group", "transport", "xla")
_COVERED = ("jax_overlap/_peers/*.py", "jax_overlap/_doctor/checks.py", "ffi/*.cc")
_COVERED += (*(f"ffi/{part}/**/*.*" for part in _PARTS), "jax_overlap/_engines/cache.py")
_CPP_TOKEN = re.compile(r"""//.*|'(?:\\.|[^'\\])'|"((?:\\.|[^"\\])*)"|(;)""")


def python_strings(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "?" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from python_strings(child)


def cpp_strings(source):
    """The literals of each statement, joined."""
    tokens = ("\n" if end else text for text, end in _CPP_TOKEN.findall(source))
    return "".join(tokens).splitlines()


def strings(*patterns):
    for path in (path for pattern in patterns for path in _ROOT.glob(pattern)):
        source = path.read_text()
        yield from (
            python_strings(ast.parse(source)) if path.suffix == ".py" else cpp_strings(source)
        )


def documented():
    """The phrases before the colon in each entry of the page's lists of messages."""
    page = (_ROOT / "docs/reference/troubleshooting.md").read_text()
    rows = re.findall(r"^- (`.+?`): .+$", page, re.MULTILINE)
    return [phrase for row in rows for phrase in re.findall("`(.+?)`", row)]


def test_each_message_with_a_remedy_is_on_the_page():
    messages = [
        text for text in strings(*_COVERED) if re.search(r"\w.*(; [a-z]{2}|\. [A-Z])", text)
    ]
    phrases = documented()
    assert len(messages) > 25
    assert [text for text in messages if not any(phrase in text for phrase in phrases)] == []


def test_each_message_on_the_page_is_in_the_source():
    source = "\n".join(strings("jax_overlap/**/*.py", *_COVERED))
    assert [phrase for phrase in documented() if phrase not in source] == []
