import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raygnn import InputError
from raygnn.storage.buckets import lease
from raygnn.storage.folders import LEASE
from tests.support.fake_bucket import error
from tests.support.places import eventually

ALWAYS = 1000


def unavailable(request):
    return error(503, "SlowDown")


def renew(lock):
    time.sleep(lease.EXPIRY_S)
    lock.confirm()


def lose_answer(server):
    """The write is made, and the client repeats it."""
    server.intercept("PUT", LEASE, lambda request: server.serve(request) and unavailable(request))


@pytest.mark.slow
def test_a_holder_renews_by_itself_until_it_is_taken_over(bucket):
    lock = bucket.try_lock(pytest.fail)
    first = bucket.read(LEASE)
    assert eventually(lambda: bucket.read(LEASE) != first) and not lock.lost
    bucket.write(LEASE, b"of another")
    assert eventually(lambda: lock.lost)
    lock.release()
    assert bucket.read(LEASE) == b"of another"


def test_a_released_lease_is_free_at_once_and_is_no_file(remote):
    for _ in range(2):
        (remote / "inner").try_lock(pytest.fail).release()
        assert (remote.names(), (remote / "inner").names(), remote.sizes()) == ([], [], {})


def test_a_holder_that_is_seen_to_renew_keeps_its_lease(remote):
    lock = remote.try_lock(pytest.fail)

    def while_waiting(text):
        assert "Waiting up to" in text
        renew(lock)

    assert remote.try_lock(while_waiting) is None
    lock.check()


@pytest.mark.parametrize("before", [None, b"", b"of a dead process"])
def test_of_those_who_all_find_it_free_one_gets_the_lease(remote, server, before):
    if before is not None:
        remote.write(LEASE, before)
    together = threading.Barrier(4, timeout=60)
    server.intercept("PUT", LEASE, lambda request: [together.wait(), server.serve(request)][1], times=4)
    with ThreadPoolExecutor(4) as pool:
        (lock,) = filter(None, pool.map(lambda _: remote.try_lock(print), range(4)))
    lock.check()


def test_a_renewal_just_before_a_takeover_defeats_it(remote, server):
    lock = remote.try_lock(pytest.fail)
    server.intercept("PUT", LEASE, lambda request: renew(lock) or server.serve(request))
    assert remote.try_lock(print) is None
    lock.check()


@pytest.mark.parametrize("late", [renew, lease.Lease.release])
def test_a_request_that_arrives_after_a_takeover_leaves_the_new_lease(remote, server, late):
    lock, successors = remote.try_lock(pytest.fail), []
    server.intercept("PUT", LEASE, lambda request: successors.append(remote.try_lock(print)) or server.serve(request))
    late(lock)
    renew(successors[0])
    assert not successors[0].lost and lock.lost == (late is renew)


def test_a_lost_answer_is_not_a_lost_lease(remote, server):
    lose_answer(server)
    lock = remote.try_lock(pytest.fail)
    lose_answer(server)
    renew(lock)
    assert not lock.lost
    lose_answer(server)
    lock.release()
    assert remote.try_lock(pytest.fail)


@pytest.mark.parametrize("answer", [error(403, "AccessDenied"), error(503, "SlowDown")])
def test_a_failed_read_neither_ends_a_lease_nor_frees_it(remote, server, answer):
    lock = remote.try_lock(pytest.fail)
    with pytest.raises(OSError, match=str(answer[0])):
        remote.try_lock(lambda _: server.intercept("GET", LEASE, lambda _: answer, ALWAYS))
    lose_answer(server)
    for use in (lambda: remote.try_lock(pytest.fail), lock.check, lambda: renew(lock)):
        with pytest.raises(OSError, match=str(answer[0])):
            use()
    server.recover()
    renew(lock)
    assert not lock.lost


def test_a_read_that_wrongly_finds_nothing_neither_ends_a_lease_nor_frees_it(remote, server):
    lock = remote.try_lock(pytest.fail)
    server.intercept("GET", LEASE, lambda _: error(404, "NoSuchKey"))
    assert remote.try_lock(pytest.fail) is None
    server.intercept("GET", LEASE, lambda _: error(404, "NoSuchKey"))
    lock.check()


@pytest.mark.parametrize("lacks", ["if-match", "if-none-match", "both, and says so"])
def test_a_server_without_conditional_writes_is_refused(remote, server, lacks):
    server.ignored_headers = (lacks, "x-goog-if-generation-match")
    if "says so" in lacks:
        server.intercept("PUT", LEASE, lambda _: error(501, "NotImplemented"), ALWAYS)
    with pytest.raises(InputError, match=r"a place cannot be locked: its server has no conditional writes.*Upgrade"):
        remote.try_lock(pytest.fail)
    assert server.objects == {}
