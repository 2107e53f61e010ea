"""Children, each test once in this process and once on a real Dask cluster."""

import asyncio
import json
import os
import threading
from pathlib import Path

import psutil
import pydantic
import pytest

import rlm
from rlm.session.root import StateRoot
from tests.model_server import Reply
from tests.subagents.conftest import obey
from tests.support import bytes_under, cli, is_gone, run, start_cli, tree_of, wait_until

HANG = "import os, time; open(f'{os.getpid()}.pid', 'w').close(); time.sleep(999)"


@pytest.fixture
def session(where, open_session):
    return open_session()


def hanging(count):
    """The kernels of this many cells that are stuck in `HANG`."""
    wait_until(lambda: len(list(Path().glob("*.pid"))) == count, 100)
    return [int(path.stem) for path in Path().glob("*.pid")]


def test_a_child_is_a_session_whose_answer_lands_in_its_output_file(session, server, where):
    child = session.run("do x = 6 ;; x * 7", name="sums", model="openai/small")
    assert child.result() == child.output_file.read_text() == "42"
    assert (child.name, child.model, child.status) == ("sums", "openai/small", "completed")
    assert child.usage.total_tokens == server.tokens
    with rlm.Session.open(child.id, read_only=True) as inside:
        assert inside.get("x") == 6
        journal = tree_of(inside).store.database.value("PRAGMA journal_mode")
    assert journal == {"local": "wal", "cluster": "delete"}[where]
    assert child.session_dir == Path(".rlm/sessions", child.id).absolute()


def test_run_returns_at_admission_and_a_child_with_no_cell_needs_no_kernel(session, server):
    release = threading.Event()
    server.respond = lambda request: release.wait(100) and "done"
    child = session.run("think")
    with pytest.raises(TimeoutError):
        child.result(timeout=0.1)
    assert session.wait([child], timeout=0.1) == []
    release.set()
    assert session.wait() == [child]
    assert not (child.session_dir / "outbox").exists()


@pytest.mark.parametrize("where", ["local", "cluster"], indirect=True)
def test_children_take_and_return_real_objects(session):
    run(
        session,
        "import numpy as np\nrate = 3\ndef scale(a): return a * rate\nrows = [np.arange(3)]",
        'task = \'do rlm.answer({"same": rows is alias, "scaled": scale(rows[0]), "f": scale})\'\n'
        "h = await rlm.run(task, vars={'scale': scale, 'rows': rows, 'alias': rows})",
    )
    assert run(session, "r = h.result(); r['same'], r['scaled'], r['f'](1)") == (
        "(True, array([0, 3, 6]), 3)"
    )
    assert "cannot leave" in session.execute("rlm.run('t', vars={'g': (n for n in [])})").text


@pytest.mark.parametrize("rows", [1_250_000, pytest.param(12_500_000, marks=pytest.mark.long)])
@pytest.mark.timeout(600)
def test_fifty_children_share_one_stored_copy(session, project, rows):
    run(session, f"import numpy as np, pandas as pd\ndf = pd.DataFrame(np.random.rand({rows}, 2))")
    session.flush()
    before = bytes_under(project / ".rlm")
    tasks = "['do rlm.answer(df.sum())'] * 4 + ['do rlm.answer({1, 2})'] * 46"
    run(session, f"hs = [rlm.run(task, vars={{'df': df}}) for task in {tasks}]")
    run(session, "r = [h.result() for h in hs]")
    assert run(session, "all(s.equals(df.sum()) for s in r[:4])") == "True"
    assert run(session, "r[4:] == [{1, 2}] * 46") == "True"
    assert bytes_under(project / ".rlm") - before < rows * 16 / 2


def test_a_child_loads_only_the_variables_that_it_reads(session):
    task = "do len(a) ;; [v.state for v in rlm.vars()]"
    child = session.run(task, vars={"a": "a" * 99_999, "b": "b" * 99_999})
    assert child.result() == "['loaded', 'deferred']"


class City(pydantic.BaseModel):
    size: int


def test_returns_is_validated_with_one_corrective_retry(session, server):
    server.script = ["big", '{"size": 3}', "big", "huge"]
    assert session.run("go", returns=City).result() == City(size=3)
    with pytest.raises(rlm.ChildError, match="wrongly twice"):
        session.run("go", returns=City).result()
    run(session, "import dataclasses\n@dataclasses.dataclass\nclass P:\n    x: int")
    code = "rlm.run('do rlm.answer(P(1))', vars={'P': P}, returns=P).result() == P(1)"
    assert run(session, code) == "True"
    plain = "type(rlm.run('do rlm.answer(Q())', vars={'Q': Q}, returns=Q).result()) is Q"
    assert run(session, "class Q: pass", plain) == "True"


def test_a_failed_child_says_why_and_can_be_resumed(session, server):
    server.script = [obey, Reply("no such luck", status=400)]
    child = session.run("do import os; os.getpid()")
    with pytest.raises(rlm.ChildError, match=r"failed: .*no such luck"):
        child.result()
    assert child.status == "failed"
    assert is_gone(int(server.requests[1].last))
    assert child.resume().result() == server.requests[1].last


def test_a_child_outlives_a_crash_of_its_kernel(session):
    assert session.run("do x = 1 ;; import os; os._exit(1) ;; x").result() == "1"


def test_cancelling_a_child_cancels_its_descendants_and_leaves_no_process(session):
    child = session.run(f"do rlm.run({'do ' + HANG!r}) ;; {HANG}")
    kernels = hanging(2)
    child.cancel()
    assert all(map(is_gone, kernels))
    assert [frame["status"] for frame in json.loads(cli("stack", "--json").stdout)] == [
        "cancelled"
    ] * 2
    with pytest.raises(rlm.ChildError, match="was cancelled"):
        child.result()


def test_a_child_whose_process_died_is_lost_and_resumes_from_its_last_cell(
    where, open_session, project
):
    code = f"h = rlm.run({f'do x = 41 ;; {HANG} ;; x + 1'!r})"
    with start_cli("exec", "-s", "test", code) as host:
        (kernel,) = hanging(1)
        assert "running" in cli("stack").stdout
        host.kill()
    wait_until(lambda: is_gone(kernel))
    assert "lost" in cli("stack").stdout
    session = open_session()
    assert run(session, "h.status") == "'lost'"
    assert "was lost" in session.execute("h.result()").text
    wait_until(lambda: not StateRoot(project / ".rlm").in_use(session.children()[0].id))
    assert run(session, "h.resume(); h.result()") == "'42'"


@pytest.mark.parametrize("where", ["cluster"], indirect=True)
def test_a_killed_workers_child_is_resumed_on_another(session):
    child = session.run(f"do x = 41 ;; {HANG} ;; x + 1")
    (kernel,) = hanging(1)
    worker = next(
        p for p in psutil.Process(kernel).parents() if "multiprocessing" in str(p.cmdline())
    )
    worker.kill()
    assert child.result(timeout=100) == "42"
    assert is_gone(kernel)


def test_closing_stops_children_and_handles_survive_a_resume(session, resume):
    run(session, f"quick = rlm.run('do 1'); quick.result(); slow = rlm.run({'do ' + HANG!r})")
    (kernel,) = hanging(1)
    session = resume(session)
    assert is_gone(kernel)
    assert run(session, "quick.result(), slow.status, rlm.list_subagents() == [quick, slow]") == (
        "('1', 'lost', True)"
    )


@pytest.mark.parametrize(
    "collect",
    ["h.result()", "while h.status != 'completed': time.sleep(0.05)\nh.result()"],
    ids=["waiting", "polling"],
)
def test_a_depth_2_tree_with_a_concurrency_of_1_finishes(where, open_session, collect):
    session = open_session(concurrency=1)
    task = f"do import time; h = rlm.run('do import os; os.environ[\"RLM_DEPTH\"]')\n{collect}"
    children = [session.run(task) for _ in range(2)]
    assert [child.result(timeout=120) for child in children] == ["\"'2'\""] * 2


def test_only_so_many_run_at_once(where, open_session):
    session = open_session(concurrency=2)
    children = [session.run(f"do {HANG}") for _ in range(3)]
    hanging(2)
    assert [child.status for child in children] == ["running", "running", "queued"]
    children[0].cancel()
    hanging(3)


def test_at_the_deepest_level_run_refuses_and_rlm_query_is_a_plain_call(where, open_session):
    session = open_session(max_depth=1)
    assert "no deeper than 1" in session.run("do rlm.run('deeper')").result()
    assert (
        run(session, "rlm_query_batched(['do rlm_query(\"plain\")', 'do 2'])")
        == "[\"'PLAIN'\", '2']"
    )


def test_a_call_that_was_cut_off_finds_its_rlm_query_child_again(session, server):
    def interrupt_and_then_obey(request):
        session.interrupt()
        wait_until(Path("go").exists)
        return obey(request)

    server.script = [interrupt_and_then_obey]
    assert session.execute("rlm_query('do 1')").status == "cancelled"
    Path("go").touch()
    assert run(session, "rlm_query('do 1'), len(rlm.list_subagents())") == "('1', 1)"
    assert len(server.requests) == 2


def test_send_reaches_a_running_child_and_wakes_a_finished_one(session):
    child = session.run(
        "do import os, time; x = 1\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    child.send("do x = 5; x")
    Path("go").touch()
    assert child.result() == "5"
    child.send("do x + 1")
    assert child.result() == "6"


def test_stopping_a_cell_spares_the_children_that_it_admitted(session):
    task = "do import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n7"
    code = f"h = rlm.run({task!r}); print('waiting'); h.result()"
    assert session.execute(code, on_output=lambda *_: session.interrupt()).status == "cancelled"
    Path("go").touch()
    assert run(session, "h.result()") == "'7'"


def test_the_parents_model_is_told_once_when_a_child_ends(session, server):
    session.ask("do rlm.wait([rlm.run('hello', name='greeter')]); ;; 1")
    told = [text for _, text in server.requests[-1].messages if "Child greeter completed" in text]
    assert len(told) == 1


def test_children_have_the_users_functions_and_their_own_directory(where, open_session, project):
    (project / "sub").mkdir()
    session = open_session(functions={"whose": lambda: os.getpid()})
    child = session.run("do import os; print(whose(), os.getcwd())", cwd="sub")
    assert child.result() == f"{os.getpid()} {project / 'sub'}"


def test_delete_subagent_takes_a_handle_id_or_name(session, project):
    run(session, f"a, b = rlm.run('a'), rlm.run('b'); rlm.run({'do ' + HANG!r}, name='c');")
    (kernel,) = hanging(1)
    assert (
        run(session, "for one in (a, b.id, 'c'): rlm.delete_subagent(one)\nrlm.list_subagents()")
        == "[]"
    )
    assert is_gone(kernel)
    assert os.listdir(project / ".rlm/sessions") == ["test"]


def test_exec_waits_for_its_children_and_stack_draws_them(where):
    inner = "rlm.run('hello', name='inner');"
    assert cli("exec", f"pass\nrlm.run({'do ' + inner!r}, name='outer');").returncode == 0
    _, root, outer, inner = (line.split() for line in cli("stack").stdout.splitlines())
    assert (root[0], outer[:3], inner[:3]) == (
        *("default", ["└─", "outer", "completed"], ["└─", "inner", "completed"]),
    )
    assert "cell 1, line 2" in " ".join(outer)


def test_exec_names_a_child_that_failed_while_it_waited(server):
    server.respond = lambda request: Reply("who?", status=401)
    done = cli("exec", *server.flags(), "rlm.run('hello', name='doomed');")
    assert "[waiting for 1 child]" in done.stderr
    assert "[child doomed failed: " in done.stderr and "refused the key" in done.stderr


def test_the_async_session_has_the_same_handles(where):
    async def delegate():
        async with rlm.AsyncSession.open("test") as session:
            child = await session.run("do rlm.answer(n + 1)", vars={"n": 1})
            return await child.result(), child.status

    assert asyncio.run(delegate()) == (2, "completed")


def test_a_fork_can_read_the_originals_children_and_not_change_them(session):
    run(session, "h = rlm.run('hello'); h.result()")
    with session.fork("copy") as fork:
        assert run(fork, "h.result()") == "'HELLO'"
        assert "belongs to another session" in fork.execute("h.send('bye')").text


def test_gc_keeps_what_children_hold_and_rm_takes_them_along(session, project):
    child = session.run("do import os; rlm.answer(os.urandom(99_999))")
    value = child.result()
    assert cli("gc").returncode == 0
    assert child.result() == value
    session.close()
    cli("rm", "test")
    assert os.listdir(project / ".rlm/sessions") == []


def test_a_bad_cluster_address_is_an_error_up_front():
    done = cli("exec", "--cluster", "bogus://127.0.0.1:1", "1")
    assert (done.returncode, done.stderr.count("\n"), done.stdout) == (2, 1, "")


def test_children_run_on_a_cluster_that_needs_tls(open_session, server):
    import dask
    from distributed import LocalCluster, Security

    issued = Security.temporary()
    ca, cert, key = issued.tls_ca_file, issued.tls_client_cert, issued.tls_client_key
    with LocalCluster(
        host="127.0.0.1",
        protocol="tls",
        security=issued,
        processes=False,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        options = server.options() | {"cluster": cluster.scheduler_address}
        with pytest.raises(rlm.UsageError, match=r"set distributed\.comm\.tls"):
            open_session(**options)
        ours = {"ca-file": ca, "client": {"cert": cert, "key": key}}
        with dask.config.set(
            {"distributed.comm.tls": dask.config.get("distributed.comm.tls") | ours}
        ):
            session = open_session(**options)
        issued.tls_client_cert = issued.tls_client_key = None  # As `dask worker` leaves them.
        with session:
            assert session.run("hello").result() == "HELLO"
