"""How a batch is shared among passes and threads."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from dts_stream.model.devices import passes
from dts_stream.model.products import one_blas_thread


@given(st.sampled_from(["cpu", "cuda"]), st.integers(1, 50_000), st.integers(1, 256))
def test_passes_take_each_span_once(device, count, channels):
    shares = passes(device, count, channels)
    assert (shares[0].start, shares[-1].stop) == (0, count)
    assert all(before.stop == after.start for before, after in pairwise(shares))
    assert all(share.start < share.stop for share in shares)


def test_a_program_gets_its_blas_threads_back_even_after_an_error():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    with threadpool_limits(2, "blas"):
        before = threads()
        with pytest.raises(ZeroDivisionError), one_blas_thread():
            with one_blas_thread():
                pass
            assert threads() <= {1}
            raise ZeroDivisionError
        assert threads() == before
