"""The ports that local servers get."""

from hybridrec.local.process import find_free_port


def test_no_port_is_returned_twice():
    assert len({find_free_port() for _ in range(500)}) == 500
