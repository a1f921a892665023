import raygnn
from raygnn.runtime.ray.session import state


def test_only_the_outermost_block_ends_a_session():
    with raygnn.session() as outer:
        with raygnn.session():
            pass
        assert repr(outer) == "Session(open)"
    assert repr(outer) == "Session(closed)" and state.current() is None


def test_a_cell_that_opens_a_session_may_be_run_twice():
    first, again = raygnn.session(), raygnn.session()
    again.close()
    assert repr(first) == "Session(closed)"
    with raygnn.session() as later:
        first.close()
        assert repr(later) == "Session(open)"
