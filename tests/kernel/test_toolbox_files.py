"""`tools`, called in a real kernel."""

import ast
import os
import stat
import subprocess
from pathlib import Path

import matplotlib.image
import pytest

import rlm

BOM = b"\xef\xbb\xbf"


class Tools:
    """Turns `tools.f(…)` into a cell, and its result or error back into data."""

    def __init__(self, session):
        self.session = session

    def value(self, code):
        result = self.session.execute(f"print(ascii({code}))", timeout=30)
        assert result.status == "ok", result.text
        return ast.literal_eval(result.stdout)

    def call(self, name, *args, **kwargs):
        return self.value(f"tools.{name}(*{args!r}, **{kwargs!r})")

    def records(self, name, *args, **kwargs):
        return self.value(f"[tuple(dict(r).values()) for r in tools.{name}(*{args}, **{kwargs})]")

    def paths(self, name, *args, **kwargs):
        return [path for path, *_ in self.records(name, *args, **kwargs)]

    def error(self, name, *args, **kwargs):
        result = self.session.execute(f"tools.{name}(*{args!r}, **{kwargs!r})", timeout=30)
        assert result.status == "error", result.text
        return f"{result.error.type}: {result.error.message}"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """These tests bind no names, so one kernel serves them all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLM_CONFIG_DIR", str(tmp_path_factory.mktemp("config")))
        folder = tmp_path_factory.mktemp("shared")
        with rlm.Session.open(root=folder / ".rlm", cwd=folder) as session:
            yield session


@pytest.fixture
def tools(shared, project):
    assert shared.execute(f"import os; os.chdir({str(project)!r})").status == "ok"
    return Tools(shared)


def make(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())


def test_a_range_holds_only_the_files_own_lines(tools):
    make({"f": "1\n2\n3\n4\n5", "empty": ""})
    assert tools.call("read", "f", limit=2) == "1\n2\n"
    assert tools.call("read", "f", offset=3, limit=3) == "3\n4\n5"
    assert tools.call("read", "empty") == ""
    assert "only 5 lines" in tools.error("read", "f", offset=6)
    assert "at least 1" in tools.error("read", "f", limit=0)
    assert "FileNotFoundError" in tools.error("read", "missing")


def test_read_gives_plain_text(tools):
    make({"f": BOM + "a\r\n\tb\x0c\r\ncafé".encode(), "binary": b"a\0b", "cut": BOM + b"\xe9"})
    assert tools.call("read", "f") == "a\n\tb\x0c\ncafé"
    assert tools.call("read", "cut") == "\ufffd"
    assert "is binary" in tools.error("read", "binary")


@pytest.mark.parametrize("name", ["a.png", "A.JPG", "no-suffix"])
@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_an_image_is_shown_as_what_it_is(tools, name, kind):
    matplotlib.image.imsave(name, [[0, 1], [1, 0]], format=kind)
    (image,) = tools.session.execute(f"tools.read({name!r})").images
    assert (image.mime_type, image.data) == (f"image/{kind}", Path(name).read_bytes())


def test_what_a_provider_would_refuse_is_not_sent_as_an_image(tools):
    make({"fake.png": "404 Not Found", "huge.png": b"\x89PNG\r\n\x1a\n" + bytes(5 << 20)})
    result = tools.session.execute("tools.read('fake.png')")
    assert (result.images, result.result) == ([], "1\t404 Not Found")
    assert "5 MiB" in tools.error("read", "huge.png")


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        (b"a\r\nb\r\n", "x\ny\n", b"x\r\ny\r\n"),
        (b"a\nb\n", "x\r\ny\r\n", b"x\ny\n"),
        (b"", "x\r\ny\n", b"x\r\ny\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nnew\nc\n", b"a\r\nb\nnew\r\nc\r\n"),
        (BOM + b"a\n", "é", BOM + "é".encode()),
        (BOM + b"a\n", "\ufeffx", BOM + b"x"),
        (BOM + b"a\r\n", b"x\n\0", b"x\n\0"),
    ],
)
def test_write_keeps_the_conventions_of_a_text_file(tools, before, content, after):
    make({"f": before})
    tools.call("write", "f", content)
    assert Path("f").read_bytes() == after


def test_write_makes_folders_and_an_ordinary_file(tools):
    make({"ordinary": ""})
    assert tools.call("write", "a/b/c", "é") == "wrote 2 bytes to a/b/c"
    assert os.stat("a/b/c").st_mode == os.stat("ordinary").st_mode


CHANGES = [
    ("write", ["def f(): 2\n"]),
    ("edit", ["1", "2"]),
    ("replace_def", ["f", "def f(): 2"]),
]


@pytest.mark.parametrize(("name", "args"), CHANGES)
def test_a_change_is_atomic_and_keeps_mode_owner_and_link(tools, name, args):
    make({"real/f": "def f(): 1\n"})
    owner = (1234, 1234) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown("real/f", *owner)
    os.chmod("real/f", 0o751)
    os.symlink("real/f", "link")
    with open("real/f") as reader:
        tools.call(name, "link", *args)
        assert reader.read() == "def f(): 1\n"
    assert Path("link").is_symlink() and Path("real/f").read_text() == "def f(): 2\n"
    status = os.stat("real/f")
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (0o751, *owner)
    assert os.listdir("real") == ["f"]


@pytest.mark.parametrize(("name", "args"), [*CHANGES, ("write", [b"x"]), ("read", [])])
def test_only_regular_files_are_read_or_replaced(tools, name, args):
    os.mkfifo("pipe")
    os.mkdir("folder")
    assert "not a regular file" in tools.error(name, "pipe", *args)
    assert "is a folder" in tools.error(name, "folder", *args)
    assert Path("pipe").is_fifo()


@pytest.mark.skipif(os.getuid() == 0, reason="nothing is read-only to root")
@pytest.mark.parametrize(("name", "args"), CHANGES)
def test_a_read_only_file_is_refused(tools, name, args):
    make({"f": "def f(): 1\n"})
    os.chmod("f", 0o444)
    assert "read-only" in tools.error(name, "f", *args)


def test_a_failed_write_leaves_the_file_and_no_litter(tools):
    make({"f": "kept"})
    assert "was not changed: utf-8 has no" in tools.error("write", "f", "\ud800")
    assert "not int" in tools.error("write", "f", 1)
    assert (os.listdir(), Path("f").read_text()) == (["f"], "kept")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (BOM + b"a\nb", "a", "x", BOM + b"x\nb"),
        (b"a\r\nb\r\nc", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\nb\r\nc\n", "b", "x\ny", b"a\nx\r\ny\r\nc\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nb\nc\nx", b"a\r\nb\nc\r\nx\n"),
        (b"\tif a:\n\t\tb\n", "\t\tb", "\t\t\\1.*", b"\tif a:\n\t\t\\1.*\n"),
        (b"caf\xe9 (a)", "(a)", "b", b"caf\xe9 b"),
    ],
)
def test_edit_changes_nothing_else(tools, before, old, new, after):
    make({"f": before})
    tools.call("edit", "f", old, new)
    assert Path("f").read_bytes() == after


def test_edit_returns_the_diff(tools):
    make({"f": BOM + "é\r\nb\r\n".encode(), "g": "a"})
    assert tools.call("edit", "f", "b", "c") == "--- f\n+++ f\n@@ -1,2 +1,2 @@\n é\n-b\n+c"
    assert tools.call("edit", "g", "a", "a\n").endswith("-a\n\\ No newline at end of file\n+a")


@pytest.mark.parametrize(
    ("old", "message"),
    [("b", r"2 times in f (lines 2, 3)"), ("aa", "2 times"), ("z", "not occur"), ("", "empty")],
)
def test_edit_needs_exactly_one_match(tools, old, message):
    make({"f": "aaa\nb\nb\n"})
    assert message in tools.error("edit", "f", old, "x")
    assert Path("f").read_text() == "aaa\nb\nb\n"


def test_grep_gives_records(tools):
    make({"a.py": BOM + b"one\r\nTwo\r\n", "d/b.txt": "two", "binary": b"two\0"})
    assert tools.records("grep", "^one$") == [("a.py", 1, "one")]
    assert tools.paths("grep", "two", ignore_case=True) == ["a.py", "d/b.txt"]
    assert tools.paths("grep", "wo", glob="*.txt") == ["d/b.txt"]
    assert tools.paths("grep", "wo", "d/b.txt") == ["d/b.txt"]
    assert tools.paths("grep", "wo", limit=1) == ["a.py"]
    assert "FileNotFoundError" in tools.error("grep", "x", "missing")


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("*.py", "a.py tests/deep/c.py tests/test_b.py"),
        ("test*", "tests/test_b.py"),
        ("tests/*", "tests/test_b.py"),
        ("./*.py", "a.py"),
        ("tests/**", "tests/deep/c.py tests/test_b.py"),
        ("tests/**/*.py", "tests/deep/c.py tests/test_b.py"),
        ("**/?.py", "a.py tests/deep/c.py"),
        ("[!a].{py,md}", "#.md tests/deep/c.py"),
        ("#*", "#.md"),
        ("[", ""),
    ],
)
def test_find_matches_globs(tools, glob, found):
    make(dict.fromkeys(["#.md", "a.py", "tests/test_b.py", "tests/deep/c.py"], ""))
    assert tools.paths("find", glob) == found.split()


def test_an_absolute_glob_is_not_silently_empty(tools, project):
    assert "`path`" in tools.error("find", f"{project}/*.py")


def test_ls_lists_one_folder(tools):
    make({"a": "12", "d/b": "1", ".git/x": "", ".rlm/y": ""})
    assert tools.records("ls") == [("a", False, 2), ("d", True, 0)]
    assert tools.value("[tools.read(entry) for entry in tools.ls('d')]") == ["1"]


def test_odd_entries_do_not_stop_a_walk(tools):
    make({"d/a": "x"})
    os.mkfifo("pipe")
    for link, target in {"broken": "missing", "loop": "loop", "d/up": "..", "to-a": "d/a"}.items():
        os.symlink(target, link)
    assert tools.paths("find") == ["broken", "d/a", "loop", "pipe", "to-a"]
    assert tools.paths("grep", "x") == ["d/a", "to-a"]


@pytest.mark.parametrize(
    "rules",
    [
        "*.log\n!keep.log\n",
        "/a.py\nbuild/\n!build/keep.log\n",
        "build/*\n!build/keep.log\n",
        "build/**\n!build/keep.log\n",
        "*\n!*/\n!*.py\n",
        "*.log\n!build\n",
        "\ufeff*.log\r\n# a.py\r\n",
        "!\nbad\\\n[z-a]\n[\n*.log\n",
        "src/**/b.py\n**/deep/\n",
        "[[:lower:]].p?  \n[^a-j]*.log\nb**\n![]b].py\n",
    ],
)
def test_what_is_ignored_is_what_git_ignores(tools, rules):
    names = "a.py a.log keep.log build/b.py build/keep.log build/deep/c.log src/a.py src/b.py"
    make(dict.fromkeys([*names.split(), "src/build", "src/a.log", "src/b.tmp", "secret", "["], "x"))
    subprocess.run(["git", "init", "-q"], check=True)
    make({".gitignore": rules, "src/.gitignore": "*.tmp\n!a.log", ".git/info/exclude": "secret"})
    command = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    seen = sorted(subprocess.check_output(command, text=True).split())
    assert sorted(tools.paths("find")) == seen
    assert sorted(tools.paths("grep", "^x$")) == [p for p in seen if ".gitignore" not in p]
    assert tools.paths("ls", "src") == [p for p in seen if p.startswith("src/")]


def test_an_ignored_folder_can_be_asked_for_by_name(tools):
    make({".git/x": "", ".gitignore": "env/", "env/.gitignore": "*", "env/lib/a.py": ""})
    assert tools.paths("find", "*.py") == []
    for path in "env", "env/lib":
        assert tools.paths("find", "*.py", path) == ["env/lib/a.py"]


def test_outline_lists_definitions(tools):
    source = (
        "@decorated\nclass A(B):\n    async def m(\n        self,  # why\n        x=1\n"
        "    ) -> int:\n        def inner(): pass\n\nif x:\n    def f(): ...\n"
    )
    make({"m.py": source, "bad.py": "x = 1\ndef (:\n"})
    assert tools.records("outline", "m.py") == [
        ("A", "class", 1, 7, "class A(B)"),
        ("A.m", "method", 3, 7, "async def m(self, x=1) -> int"),
        ("A.m.inner", "function", 7, 7, "def inner()"),
        ("f", "function", 10, 10, "def f()"),
    ]
    assert tools.error("outline", "bad.py").startswith("SyntaxError: bad.py, line 2")


@pytest.mark.parametrize(
    "source",
    [
        "def m(self):\n    if 1:\n        return 2",
        "\n    def m(self):\n        if 1:\n            return 2\n    ",
        "  \r\ndef m(self):\r\n\tif 1:\r\n\t\treturn 2\r\n",
    ],
    ids=["flush", "indented", "tabs"],
)
@pytest.mark.parametrize(
    ("head", "indent", "newline", "tail"),
    [
        (b"", b"    ", b"\n", b"\n\n    # after\n    y  =  2\r\n"),
        (BOM, b"    ", b"\r\n", b"\r\n"),
        (b"", b"\t", b"\n", b""),
        (b"", b"    ", b"\r\n", b""),
        (b"# coding: latin-1\n# caf\xe9\n\x0c\n", b"    ", b"\n", b"\n"),
        (b"s = '''a\rb'''\r\n", b"    ", b"\n", b"\nz = 1\n"),
    ],
    ids=["mixed", "bom-crlf", "tabs", "no-newline", "latin-1", "lone-cr"],
)
def test_replace_def_leaves_every_other_byte(tools, source, head, indent, newline, tail):
    def file(method):
        body = b"class A :\n\t# before\n" + method
        return head + body.replace(b"\t", indent).replace(b"\n", newline) + tail

    make({"m.py": file(b"\t@old\n\tdef m(self):\n\t\treturn 1")})
    assert "return 2" in tools.call("replace_def", "m.py", "A.m", source)
    assert Path("m.py").read_bytes() == file(b"\tdef m(self):\n\t\tif 1:\n\t\t\treturn 2")


@pytest.mark.parametrize("margin", ["", "    "])
def test_replace_def_keeps_the_new_strings_and_comments(tools, margin):
    new = "@# one\n@def m():\n@    return '''a\n b'''\n@    # two\n@# three\n"
    make({"m.py": "class A:\n    def m(): pass\n"})
    tools.call("replace_def", "m.py", "A.m", new.replace("@", margin))
    assert Path("m.py").read_text() == "class A:\n" + new.replace("@", "    ")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("A.mm", "def m(): pass", "try A.m"),
        ("twice", "def twice(): pass", "(lines 3, 4)"),
        ("A.m", "def m(:", "not valid Python"),
        ("A.m", "return 1", "whole `def`"),
        ("A.m", "", "whole `def`"),
        ("A.m", "    def m(): pass\ndef dropped(): pass", "same margin"),
    ],
)
def test_replace_def_refuses_and_changes_nothing(tools, name, source, message):
    before = "class A:\n    def m(): pass\ndef twice(): pass\ndef twice(): pass\n"
    make({"m.py": before})
    assert message in tools.error("replace_def", "m.py", name, source)
    assert Path("m.py").read_text() == before
