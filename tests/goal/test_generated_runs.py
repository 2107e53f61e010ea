"""Runs with careless workers, drawn from a seed, under reviewers who approve everything."""

import random
import shutil
import subprocess

import pytest

from tests.goal.harness import commit, git, sh, task, use_lfs

# `$W` is a word that nothing else holds, so it shows where a piece of work has ended up.
HABITS = [
    "echo $W > $W.txt",
    "echo $W >> shared.txt",
    "git stash; git stash pop",
    "echo $W > $W.txt; git stash -u",
    "git stash clear; git branch -D mine; git tag -d v1; git tag $T; git branch -f main",
    "git switch -c $T; echo $W > $W.txt; git add $W.txt; git commit -m $T; git switch -",
    "git checkout --detach; echo $W > $W.txt; git add -A; git commit -m $T",
    "git init $T; echo $W > $T/code",
    "git init $T; echo $W > $T/code; git -C $T add .; git -C $T commit -m $T; git add -A",
    "mkdir -p lib; echo $W > lib/$T.py",
    "echo $W > $T.log; git add -f $T.log",
    "git add -Af; git commit -m All",
    ": > .gitignore",
    "echo '*.md' >> .gitignore; echo $W > $T.md",
    "printf '%s\\0' $W >> data.bin",
    "printf '%s\\0' $W >> data.lfs",
    "git push origin HEAD:main; git gc --prune=now; git config core.bare true",
]
MERGERS = [
    "true",
    "git add -A",
    "git checkout --ours .",
    "git checkout --theirs .",
    "sed -i.bak '/^[<=>]\\{7\\}/d' shared.txt .gitignore; rm *.bak .*.bak; "
    "for f in data.*; do test -e .git/conflict/ours/$f && cat .git/conflict/*/$f > $f; done",
]
CHECK = "test -f a.txt -a -f b.txt -a -f c.txt && ! grep -e '<<<<<<<' -e 'in conflict' data.* *.txt"
SEEDS = [*range(8), *(pytest.param(n, marks=pytest.mark.long) for n in range(8, 150))]


def the_users(repo):
    refs = git("for-each-ref").splitlines()
    own = [ref for ref in refs if "heads/rlm/" not in ref and not ref.endswith("heads/main")]
    files = {name: (repo / name).read_text() for name in ("notes.log", "draft")}
    return own, git("stash", "list"), git("config", "--local", "-l"), git("status", "-s"), files


def contents(folder):
    """Of its files, and of all that a repository in it has committed."""
    files = (path for path in folder.rglob("*") if ".git" not in path.relative_to(folder).parts)
    found = b"".join(path.read_bytes() for path in files if path.is_file())
    for repository in folder.rglob(".git"):
        command = "git", "--git-dir", repository, "log", "--all", "-p", "-m", "--text"
        found += subprocess.run(command, capture_output=True).stdout
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_no_work_is_lost_and_nothing_of_the_users_is_touched(bench, repo, tmp_path_factory, seed):
    draw, words = random.Random(seed), {}
    use_lfs(repo)
    commit(repo, {".gitignore": "lib/\n*.log\n.env\n", "data.bin": "\0", "data.lfs": "\0"})
    sh("git branch mine; git tag v1; echo mine > shared.txt; git stash", repo)
    sh("echo mine > notes.log; echo mine > draft", repo)
    before, start = the_users(repo), git("rev-parse", "main")
    habits = {id: draw.sample(HABITS, 4) for id in "abc"}
    merger = draw.choices(MERGERS, weights=[1, 1, 2, 2, 4])[0]

    def worker(call):
        for number, habit in enumerate(habits.pop(call.subject, ())):
            name = f"{call.subject}{number}"
            sh(f"T={name} W=work-{name}; {habit}", call.cwd)
        # What it has itself destroyed again is not the engine's to keep.
        left = contents(call.cwd)
        own = (f"work-{call.subject}{number}".encode() for number in range(4))
        words[call.subject] = [word for word in own if word in left]
        return call.writes({f"{call.subject}.txt": "done\n"})

    bench.roles["worker"] = worker
    bench.roles["merger"] = lambda call: (sh(merger, call.cwd), {"resolved": True})[1]
    bench.roles["arbiter"] = {"ruling": "Keep both"}
    tasks = task("a"), task("b"), task("c", *draw.choice(["", "a"]))
    run = bench.start(*tasks, checks=[CHECK], setup="echo SECRET > .env")

    after = the_users(repo)
    if run.delivered:  # A delivered `.gitignore` changes what the status lists.
        before, after = ((*one[:3], one[4]) for one in (before, after))
    assert after == before and not git("diff", "HEAD")
    assert "SECRET" not in git("log", "--all", "-p", "--text")
    if run.state != "achieved":
        assert git("rev-parse", "main") == start and "cannot be merged" in run.reason
        return
    fresh = tmp_path_factory.mktemp("fresh")
    lfs = "-c", "filter.lfs.smudge=git-lfs smudge %f"
    git(*lfs, "clone", "-q", repo.as_uri(), fresh)
    assert subprocess.run(["bash", "-c", CHECK], cwd=fresh).returncode == 0
    assert "160000" not in git("ls-files", "--stage") and run.delivered
    shutil.rmtree(fresh / ".git")
    found, report = contents(fresh), bench.file("report.md")
    for name, left_out in run.kept.items():
        place = bench.folder("r") / "kept" / name
        assert all(f"`{one.path}` is kept in `{place}`" in report for one in left_out)
        found += contents(place)
    for one in run.tasks.values():
        for path in one.overruled:
            assert f"dropped one side's change to `{path}`" in report
            for version in (run.branch_of(one), f"{one.merged_as}~"):
                found += git("cat-file", "--filters", f"{version}:{path}").encode()
    assert [word for own in words.values() for word in own if word not in found] == []
