"""The plan format."""

import hashlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlm.plan import blocks, grammar, markdown
from rlm.plan.plan_files import Snapshot, id_of
from tests.plan.cast import PLAN

BATCH = "## A\n- [ ] a\n"
SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "mixed endings": lambda text: text.replace(".\n", ".\r\n"),
    "stars": lambda text: text.replace("- [", "* ["),
    "pluses": lambda text: text.replace("- [", "+ ["),
    "numbers": lambda text: text.replace("- [", "1. ["),
    "numbers in brackets": lambda text: text.replace("- [", "12) ["),
    "tabs": lambda text: re.sub(r"(?m)(^-|^#+|\]) ", "\\1\t", text),
    "no-break spaces": lambda text: text.replace("# ", "#\xa0").replace("- ", "-\xa0"),
    "ideographic spaces": lambda text: re.sub(r"([#\]-]) ", "\\1\u3000", text),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "Setext": lambda text: re.sub(
        r"(?m)^(#+) (.*)", lambda found: f"{found[2]}\n{'=-'[len(found[1]) - 1] * 5}", text
    ),
    "closed headings": lambda text: re.sub(r"(?m)^(#+) .*", r"\g<0> \1", text),
    "indented": lambda text: re.sub(r"(?m)^", "  ", text),
    "loose": lambda text: text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "front matter": lambda text: "---\ntags: [plan]\n---\n" + text,
}


def parse(text):
    return grammar.parse(text.encode())


def outline(plan):
    return plan.filename, [(one.key, plan.batch(one).tasks) for one in plan.sections]


def test_a_plan_is_a_preamble_and_batches_as_they_were_written():
    plan = parse(PLAN)
    batch = plan.batch(plan.pending)
    assert plan.filename == "Cache_Exchange_Rates.md"
    assert batch.preamble == "# Cache Exchange Rates\n\nUse only the standard library."
    assert batch.text == PLAN[PLAN.index("## Build") : PLAN.index("\n\n## Check")]
    assert [task.text for task in batch.tasks] == re.findall(r"\] (.*)", batch.text)
    assert (batch.index, batch.total) == (1, 3)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("title", ["Cache Exchange Rates", "為替レートの保存"])
def test_a_plan_as_people_save_it_has_the_same_batches_and_only_its_boxes_change(save, title):
    clean = PLAN.replace("Cache Exchange Rates", title)
    plan = parse(save(clean))
    assert outline(plan) == outline(parse(clean))
    for boxes in (2, 3, 4):
        plan = grammar.parse(plan.ticked(plan.pending))
        assert plan.data == save(clean.replace("[ ]", "[x]", boxes)).encode()
    assert plan.pending is None and plan.cleared() == save(clean).encode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", [(1, "no_title"), (1, "no_batch")]),
        (BATCH, [(1, "no_title")]),
        (f"# T\n{BATCH}# U\n", [(4, "extra_title")]),
        (f"{BATCH}\n# T\n", [(4, "late_title")]),
        (f"# ?! 🚀\n{BATCH}", [(1, "empty_title")]),
        ("# T\n\nWords.\n\n", [(3, "no_batch")]),
        (
            f"# T\n- fine\n  - [ ] nested\n- [x] b\n{BATCH}",
            [(3, "preamble_task"), (4, "preamble_task")],
        ),
        (f"# T\n{BATCH}## B\n- plain\n", [(4, "no_tasks")]),
        (f"# T\n{BATCH}##B\n- [ ] b\n", [(4, "unspaced_heading")]),
        (f"# T\n{BATCH}B\n---\n- [ ] b\n", [(4, "unspaced_heading")]),
        (f"# T\n{BATCH}that wraps\n---\n## B\n- [ ] b\n---\n- [ ] c\n", []),
        (f"# T\n{BATCH}<!-- note\n\n## B\n- [ ] b -> c\n", [(4, "open_html")]),
        (f"# T\n{BATCH}\n</details>\n## B\n\n- [ ] b\n", [(5, "open_html")]),
        (f"# T\n{BATCH}\n<br>\n1. [ ] b", [(5, "open_html")]),
        (f"# T\n{BATCH}{'- ' * 100}a\n## B\n- [ ] b\n", [(4, "too_large")]),
        ("# T\n##\n- [ ] a\n", [(2, "empty_heading")]),
        ("# T\n## Straße é\n- [ ] a\n## STRASSE \t e\u0301\n- [ ] b\n", [(4, "duplicate_heading")]),
        (f"# T\n{BATCH}\n```\ncode\n\n## B\n- [ ] b\n", [(5, "open_fence")]),
        (f"\ufeff# T\r\n\r\n{BATCH}\r## A\r\n", [(6, "duplicate_heading"), (6, "no_tasks")]),
        (f"# T\n{BATCH}é".encode("latin-1"), [(4, "not_utf8")]),
        (PLAN.encode("utf-16"), [(1, "not_utf8")]),
        (PLAN.encode("utf-16-le"), [(1, "not_utf8")]),
        pytest.param(PLAN + " " * grammar.MAX_BYTES, [(1, "too_large")], id="large"),
    ],
)
def test_each_problem_has_its_line_and_cause(text, expected):
    _, problems = grammar.examine(text.encode() if isinstance(text, str) else text)
    assert [(problem.line, problem.code) for problem in problems] == expected


@pytest.mark.parametrize(
    "text",
    [
        "> " * 90 + "a\n" * 200,
        "> # a\nb\n" * 200,
        "- " * 90 + "a" * 9000,
        "|a" * 99 + "\n" + "|-" * 99 + "\na" * 99,
    ],
    ids=["deep quotation", "many quotations", "long line", "wide table"],
)
def test_a_short_text_that_is_slow_to_read_is_refused_where_a_plain_one_is_not(text, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_EFFORT", 10_000)
    assert len(parse(f"# T\n{BATCH}" + "- [ ] a\n  - [ ] b\n" * 300).boxes) == 601
    _, (problem,) = grammar.examine(f"# T\n{BATCH}\n{text}".encode())
    assert problem.code == "too_large" and "too long to read" in problem.message


OPEN = [
    *(
        f"- [{mark}] two"
        for mark in ["", "  ", " x", "x ", "\t", "\u200b", "...", "->", *"~-/?!>*_.o✓"]
    ),
    *(
        f"{start}[ ] two"
        for start in ["-", "*", "+", "1.", "2)", "  -", "> -", "- - ", "-- ", "\\- "]
    ),
    *(
        f"{start} [ ] two"
        for start in ["•", "–", "—", "・", "a.", "(b)", "iv.", "1.2", "3", "- 1.1"]
    ),
    *("- [ ]two", "-[]two", "- **[ ]** two", "- \u200b[ ] two", "### [ ] two", "#### - [~] two"),
    *("-\n  [ ] two", "Next:\n2. [ ] two", "- [ ]: two, then"),
]
UNCLEAR = [
    *(
        f"- {box} two"
        for box in [*"☐□⬜🔲", "( )", "()", "{ }", "\uff3b \uff3d", "【 】", "[[ ]]", "[", "]"]
    ),
    *(f"- {box} two" for box in ["\\[ \\]", "\\[ ]", "[TODO]", "[wip]", "[in progress]"]),
    *("[ ] two", "[] two", "[~] two", "☐ two", "- [ ](two)", "- [ ][P1] two", "- two [ ]"),
    *("- **Step 2:** [ ] two", "- [x] done - [ ] two", '- <input type="checkbox"> two'),
    *("\n        - [ ] two", "\nText.\n\n    - [ ] two", "\nSteps:\n\n\t- [~] two"),
    *("\n| Done | Task |\n|-|-|\n| [ ] | two |", "- :white_large_square: two"),
    *("- \u2003\n  [ ] two", "- 🔴 [ ] two", "- (P1) [ ] two", "- [&nbsp;] two"),
    "\x1b[32m- [~] two\x1b[0m",
]


@pytest.mark.parametrize("gap", ["", "\n"])
@pytest.mark.parametrize("typed", OPEN)
def test_a_box_is_open_however_it_was_typed_and_only_its_inside_is_ticked(typed, gap):
    before = f"# T\n## A\n- [x] one\n{gap}"
    plan = parse(f"{before}{typed}\n")
    one, two = plan.batch(plan.pending).tasks
    assert (one.done, two.done) == (True, False) and "two" in two.text
    ticked = plan.ticked(plan.pending)
    assert ticked.decode() == before + re.sub(r"\[.*\]", "[x]", typed) + "\n"
    assert grammar.parse(ticked).pending is None


@pytest.mark.parametrize("first", ["- [x] one", "- one"])
@pytest.mark.parametrize("typed", UNCLEAR)
def test_what_only_looks_like_a_box_is_refused_with_its_line(typed, first):
    text = f"# T\n## A\n{first}\n{typed}"
    _, (problem,) = grammar.examine(text.encode())
    assert (problem.line, problem.code) == (text.count("\n") + 1, "unclear_task")


@pytest.mark.parametrize(
    "hiding", ["<details>\n- [ ] b\n</details>", "```\n- [~] b", "<!--\n  -[ ] b", "<br>\n- [] b"]
)
def test_no_slip_hides_a_box(hiding):
    assert grammar.examine(f"# T\n{BATCH}\n{hiding}\n".encode())[1]


@pytest.mark.parametrize(
    "lookalike",
    [
        "```md\n# X\n## Y\n- [ ] z\n```",
        "~~~\n## Y\n```\n- [ ] z\n~~~",
        "````\n```\n## Y\n```\n- [ ] z\n````",
        "- item\n\n  ```\n  ## Y\n  - [ ] z\n  ```",
        "Code:\n\n    ## Y\n    - [ ] z",
        "<!--\n## Y\n\n- [ ] z\n-->",
        "<div>\n## Y\n- [ ] z\n</div>",
        "> ## Y",
        "| a |\n|---|\n| `- [ ] z` |\n| [] |",
        "- [1] A source\n- [docs] are elsewhere\n- [a][b]\n\n[a]: https://example.com",
        "- ✅ Works today\n- (a) or (b)",
        "- [x](https://example.com)\n- `[ ]` z\n- then [ ] z",
    ],
)
@pytest.mark.parametrize("ending", ["", "\n"])
def test_lookalikes_are_text_and_are_never_ticked(lookalike, ending):
    text = f"# T\n\n{lookalike}\n\n{BATCH}\nThen:\n\n{lookalike}{ending}"
    plan = parse(text)
    assert outline(plan) == outline(parse(f"# T\n{BATCH}"))
    assert plan.ticked(plan.pending).decode() == text.replace("[ ] a", "[x] a")


def test_deeper_headings_and_nested_boxes_belong_to_their_batch():
    deep = "".join(f"{'  ' * depth}- [ ] {depth}\n" for depth in range(30))
    plan = parse(f"# T\n## A\n- [X] done\n## B\n### C\n- [X] b\n\t- [ ] [c]\n> - [ ] d\n\n{deep}")
    assert [len(one.boxes) for one in plan.sections] == [1, 33] and plan.pending.key == "b"
    assert plan.ticked(plan.pending) == plan.data.replace(b"[ ]", b"[x]")


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("  Fix: the `parser` (v2.1)!  ", "Fix_the_parser_v2_1"),
        ("../../etc/passwd", "etc_passwd"),
        ("a__b", "a_b"),
        ("Cafe\u0301 ❤️ Кэш", "Café_Кэш"),
        ("हिन्दी योजना", "हिन्दी_योजना"),
        ("a" + "語" * 50, "a" + "語" * 39),
        ("a" * 119 + " b", "a" * 119),
    ],
)
def test_the_name_keeps_letters_and_digits(title, name):
    assert grammar.name_for(title) == name


def test_ticking_moves_the_revision_and_the_batch_but_not_the_structure():
    plan_id = id_of("Cache_Exchange_Rates.md")
    assert plan_id == id_of("CACHE_exchange_rates.MD") != id_of("Other.md")
    first, half, second = (
        Snapshot.of(plan_id, parse(PLAN.replace("[ ]", "[X]", count))) for count in range(3)
    )
    assert first.revision == first.structure == hashlib.sha256(PLAN.encode()).hexdigest()
    assert (first.bitmap, half.bitmap, second.bitmap) == ("00", "10", "0")
    assert first.batch_id == half.batch_id != second.batch_id
    assert first.structure == second.structure and first.revision != half.revision


PIECES = ["- ", "1. ", "> ", "  ", "\t", "[ ] ", "[x] ", "[", "]", "a", "\n", "\r\n", "\r", "\f"]
PIECES += [
    "\u2028",
    "\xa0",
    "```",
    "---",
    "## ",
    "\n- [ ] ",
    "\n\n",
    "|",
    "[a]: b",
    "[~]",
    "-",
    "(",
    ":",
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_ticking_any_text_finishes_the_batch_and_changes_only_what_is_in_brackets(pieces):
    plan, problems = grammar.examine(f"# T\n{BATCH}{''.join(pieces)}".encode())
    if not problems:
        after = grammar.parse(plan.ticked(plan.pending))
        assert after.sections[0].done and len(after.boxes) == len(plan.boxes)
        assert after.cleared() == plan.cleared()
        inside = re.compile(rb"\[[^][\r\n]*\]")
        assert inside.sub(b"[]", after.data) == inside.sub(b"[]", plan.data)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PIECES, "\n- [ ] a\n", "\n2. [x] b\n", "<br>"]), max_size=12))
def test_the_shortcut_for_plain_tasks_reads_them_as_the_list_rule_does(pieces):
    text = f"{BATCH}{''.join(pieces)}".replace("\r", "")
    quick = markdown.outline(text)
    with blocks.PARSER.reset_rules():
        blocks.PARSER.disable("lone_task")
        assert markdown.outline(text) == quick
