"""Deadlines on calls to Ray's head, with a socket of the test's own in the place of a GCS."""

import socket
import threading

import pytest

from raygnn.control.executor import HeadLost
from raygnn.runtime.ray import gcs, internals


@pytest.fixture
def port(monkeypatch):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setattr(gcs, "_address", lambda: f"127.0.0.1:{port.getsockname()[1]}")
        monkeypatch.setattr(internals, "gcs_is_silent", lambda timeout_s: False)
        yield port
    gcs.forget_loss()


def test_values_and_errors_come_back(port):
    assert gcs.ask(int, "11", base=2) == 3
    with pytest.raises(ValueError, match="eleven"):
        gcs.ask(int, "eleven")


def test_a_call_that_blocks_is_given_up_and_no_other_is_made(port, monkeypatch):
    monkeypatch.setattr(gcs, "_PERIOD_S", 0.005)
    port.listen()
    released, made = threading.Event(), []

    def block():
        monkeypatch.setattr(internals, "gcs_is_silent", lambda timeout_s: True)
        released.wait()

    for call in (block, lambda: made.append(True)):
        with pytest.raises(HeadLost, match="has not answered"):
            gcs.ask(call)
    released.set()
    assert not made


def test_a_head_that_is_gone_is_sent_no_call(port, monkeypatch):
    monkeypatch.setattr(gcs, "_PERIOD_S", 0.005)
    monkeypatch.setattr(internals, "gcs_is_silent", lambda timeout_s: True)
    made = []
    with pytest.raises(HeadLost, match="Lost Ray's head"):
        gcs.ask(made.append, True)
    assert not made


def test_a_slow_call_goes_on_while_the_head_answers(port, monkeypatch):
    monkeypatch.setattr(gcs, "_PERIOD_S", 0.005)
    port.listen()
    pings = threading.Semaphore(0)
    monkeypatch.setattr(internals, "gcs_is_silent", lambda timeout_s: bool(pings.release()))
    assert gcs.ask(lambda: all(pings.acquire() for _ in range(3)))
