import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raygnn.storage import lease
from tests.support.places import eventually

pytestmark = pytest.mark.slow


def test_a_live_holder_keeps_its_lease_and_leaves_nothing(bucket):
    said = []
    hold = bucket.try_hold(said.append)
    time.sleep(lease.EXPIRY_S)
    assert said == [] and bucket.try_hold(said.append) is None and "Waiting up to" in said[0]
    hold.confirm()
    assert not hold.lost
    hold.release()
    assert bucket.sizes() == {}


def test_of_those_who_start_together_one_gets_the_lease(bucket, monkeypatch):
    monkeypatch.setattr(lease, "SETTLE_S", 1)
    with ThreadPoolExecutor(4) as pool:
        holds = [hold for hold in pool.map(lambda _: bucket.try_hold(print), range(4)) if hold]
    assert [hold.lost for hold in holds] == [False]
    holds[0].release()


def test_a_lease_that_stands_still_is_taken_over(bucket):
    bucket.write(lease.LEASE, b"of a dead process")
    started = time.monotonic()
    hold = bucket.try_hold(print)
    assert time.monotonic() - started > lease.EXPIRY_S and not hold.lost
    hold.release()


def test_a_holder_notices_a_takeover_and_leaves_the_new_lease(bucket):
    hold = bucket.try_hold(print)
    with hold._renewing:
        bucket.write(lease.LEASE, b"of another")
    assert eventually(lambda: hold.lost)
    hold.release()
    assert bucket.read(lease.LEASE) == b"of another"
