"""Results read like a terminal, and values hold no advice."""

import re

import pytest

from tests.support import run


def shown(session, code):
    result = session.execute(code)
    assert result.status == "ok", result.text
    return result.text


def test_a_command_shows_what_it_wrote_and_keeps_its_fields(session, resume):
    run(session, "done = sh('echo a; sleep 0.1; echo b >&2; sleep 0.1; echo c; exit 3')")
    assert shown(session, "done") == shown(session, "print(done)") == "a\nb\nc\n[exit code 3]"
    assert shown(session, "sh('echo \"x\ty\"')") == "x\ty"
    session = resume(session)
    assert shown(session, "done") == "a\nb\nc\n[exit code 3]"
    assert run(session, "dict(done)") == repr(
        {"returncode": 3, "stdout": "a\nc\n", "stderr": "b\n"}
    )


def test_the_file_tools_show_a_short_line_an_item(session, project):
    (project / "src").mkdir()
    (project / "src/a.py").write_text("class A:\n    def f(self):\n        return 1\n")
    assert shown(session, "tools.read('src/a.py', 2)") == "2\t    def f(self):\n3\t        return 1"
    assert shown(session, "tools.grep('f|1')[:2]") == (
        "src/a.py:2:     def f(self):\nsrc/a.py:3:         return 1"
    )
    assert shown(session, "print(tools.find('*.py'))") == "src/a.py (43 B)"
    assert shown(session, "tools.ls()") == "src/"
    assert shown(session, "tools.outline('src/a.py')") == "1-3 class A\n2-3 def A.f(self)"
    assert "\n-        return 1\n+        return 2" in shown(
        session, "tools.edit('src/a.py', '1', '2')"
    )
    assert (
        run(session, "type(tools.read('src/a.py')), isinstance(tools.ls(), list)") == "(str, True)"
    )


def test_a_long_file_says_which_lines_are_not_shown_and_how_to_get_them(session, project):
    rows = [f"row {n} " + "x" * 30 for n in range(1, 2717)]
    (project / "long.txt").write_text("\n".join(rows) + "\n")
    seen, call = [], "tools.read('long.txt')"
    while call:
        text = shown(session, call)
        seen += re.findall(r"^ *\d+\t(.*)", text, re.M)
        call = "".join(re.findall(r"are not shown; (.*) has them", text))
    assert seen == rows


def test_a_cut_in_printed_text_names_exactly_the_missing_lines(session):
    text = shown(session, "for n in range(1, 4001): print('line', n)")
    head, cut, tail = re.split(r"\n(\[….*…\])\n", text)
    first, last, call = re.search(r"lines (\d+)-(\d+);.* and (.*) those lines", cut).groups()
    assert head.endswith(f"line {int(first) - 1}") and tail.startswith(f"line {int(last) + 1}\n")
    assert "\n".join([head, shown(session, call), tail]) == "\n".join(
        f"line {n}" for n in range(1, 4001)
    )


def test_an_unfinished_last_line_is_the_cells_own(session):
    result = session.execute("print('a', end='')\n'b'")
    assert (result.text, result.notices) == ("a\n'b'", [])


def test_redraws_and_colours_are_gone_from_what_the_model_sees(session):
    result = session.execute(
        "import sys\n"
        "for n in range(600):\n"
        "    print(f'\\r\\x1b[32m{n:3} ' + '#' * 60 + '\\x1b[0m', end='', file=sys.stderr)\n"
        "    print('\\n\\rinner\\x1b[A', end='', file=sys.stderr)\n"
        "print('\\rdone', file=sys.stderr)\n"
        "sh(r'printf \"1%%\\r99%%\\r\\n\\033[1;31mFAILED\\033[0m\\n\"')"
    )
    assert result.text == "done\n99%\nFAILED"
    assert result.stderr.count("\r") > 600


PLOTLY = {
    "application/vnd.plotly.v1+json": {
        "data": [{"type": "bar"}],
        "layout": {"title": {"text": "T"}},
    },
    "text/html": "<script>" + "x" * 9999 + "</script>",
}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("d.JSON({'é': [1]})", '{"é": [1]}'),
        ("d.HTML('<style>p{}</style><p>one</p><script>go()</script>two')", "one\ntwo"),
        ("d.Javascript('go()')", "[A script, which only a notebook shows]"),
        ("d.SVG('<svg></svg>')", "[An SVG image, which only a notebook shows]"),
        ("d.IFrame('page.html', 1, 1)", "[A display with no text (text/html)"),
        (f"d.display({PLOTLY!r}, raw=True)", "[A Plotly figure 'T' (bar)."),
        ("d.HTML('<table><tr><th>a<th>b</th></tr><tr><td>1</td></tr></table>')", "a | b\n1"),
    ],
    ids=lambda value: value[:12],
)
def test_a_rich_display_gives_its_content_or_one_line(session, code, expected):
    text = shown(session, f"import IPython.display as d\n{code}")
    assert text.startswith(expected) and len(text) < 120


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("import pandas\npandas.DataFrame({'city': [1]})['City']", "columns are 'city'."),
        ("row = {'id': 1}\nrow['ID']", "The keys of `row` are 'id'."),
        (
            "import sqlite3\ndb = sqlite3.connect(':memory:')\n"
            "db.execute('CREATE TABLE t (a, b)')\ndb.execute('SELECT c FROM t')",
            "has only t(a, b).",
        ),
    ],
)
def test_a_wrong_guess_at_a_name_is_told_the_right_ones(session, code, hint):
    assert hint in session.execute(code).text
