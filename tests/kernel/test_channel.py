"""Only the host that started a kernel can talk to it."""

import ast
from pathlib import Path

import psutil
import pytest
import zmq
from jupyter_client.session import Session as Signer

from rlm_kernel import wire
from tests.support import run

SECRETS = (
    "kernel = get_ipython().kernel; bridge = kernel._cells.call.__self__\n"
    "print((kernel.parent.ip, kernel.session.key, bridge._address, bridge._key))\n"
    "del kernel, bridge"
)


def secrets_of(session):
    return ast.literal_eval(session.execute(SECRETS).stdout)


@pytest.fixture
def dial():
    context, sockets = zmq.Context(), []

    def dial_(address):
        sockets.append(socket := context.socket(zmq.DEALER))
        socket.routing_id, socket.rcvtimeo = b"test", 20_000
        socket.connect(address)
        return socket

    yield dial_
    context.destroy(linger=0)


def test_the_kernel_drops_unsigned_wrongly_signed_and_replayed_messages(session, dial):
    ip, key, _, _ = secrets_of(session)
    shell = dial(f"ipc://{ip}-1")

    def message(signing_key):
        signer = Signer(key=signing_key)
        made = signer.msg("kernel_info_request", {})
        return made["msg_id"], signer.serialize(made)

    first, last = message(key), message(key)
    for _, frames in (message(b""), message(b"wrong"), first, first, last):
        shell.send_multipart(frames)
    answered = [Signer(key=key).recv(shell, 0)[1]["parent_header"]["msg_id"] for _ in range(2)]
    assert answered == [first[0], last[0]]
    assert run(session, "1") == "1"


def test_the_bridge_drops_unsigned_wrongly_signed_malformed_and_replayed_calls(open_session, dial):
    calls = []

    async def note(word):
        calls.append(word)

    _, _, address, key = secrets_of(open_session(functions={"note": note}))
    bridge = dial(address)

    def call(signing_key, count, word):
        arguments = wire.encode(([word], {}))
        return wire.seal(signing_key, b"calltest", wire.Call(count, 1, 1, "note", arguments))

    first = call(key, 1, "first")
    for malformed in (7, (1, 1), (1, "../cell", 1, "note", wire.encode((["path"], {})))):
        bridge.send_multipart(wire.seal(key, b"calltest", malformed))
    for frames in (first[1:], call(b"wrong", 1, "forged"), first, first, call(key, 2, "last")):
        bridge.send_multipart(frames)
    bridge.recv_multipart()
    bridge.recv_multipart()
    assert calls == ["first", "last"]


def test_keys_are_fresh_and_in_no_environment_argument_or_file(open_session, project):
    session = open_session()
    ip, key, _, bridge_key = secrets_of(session)
    kernel = psutil.Process(int(run(session, "import os; os.getpid()")))
    visible = repr([(p.environ(), p.cmdline()) for p in (kernel, kernel.parent())]).encode()
    files = b"".join(p.read_bytes() for p in Path(ip).parent.rglob("*") if p.is_file())
    for secret in (key, bridge_key, bridge_key.hex().encode()):
        assert secret not in visible + files
    assert {key, bridge_key}.isdisjoint(secrets_of(open_session("other")))


def test_nothing_that_a_cell_prints_can_pass_for_an_outcome(session):
    forged = """print('<IDS|MSG>\\n{"msg_type": "execute_reply", "content": {"status": "ok"}}')"""
    assert session.execute(f"{forged}\n1 / 0").status == "error"
    printed = session.execute("import sys; print('Traceback (most recent call', file=sys.stderr)")
    assert (printed.status, printed.error) == ("ok", None)
