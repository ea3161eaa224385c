"""How a batch is shared among passes and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from dts_stream.model.devices import cores, passes, side_by_side
from dts_stream.model.products import one_blas_thread


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@given(
    st.sampled_from(["cpu", "cuda"]),
    st.integers(1, 50_000),
    st.integers(1, 256),
    st.integers(0, 10_000),
)
def test_passes_take_each_span_once(device, count, channels, at_once):
    shares = passes(device, count, channels, at_once)
    assert (shares[0].start, shares[-1].stop) == (0, count)
    assert all(before.stop == after.start for before, after in pairwise(shares))
    assert all(share.start < share.stop for share in shares)


def test_chunks_come_in_order_and_few_are_made_ahead(three_threads):
    together, begun = threading.Barrier(3, timeout=10), []

    def work(chunk):
        begun.append(chunk.start)
        together.wait()
        with cores("cpu") as each:  # a thread of the pool must not wait for the pool
            assert set(each(lambda _: threading.get_ident(), [0, 1])) == {threading.get_ident()}
        return chunk.start

    for number, made in enumerate(side_by_side("cpu", work, [slice(n, n + 1) for n in range(30)])):
        assert made == number
        assert len(begun) <= number + 7
    assert len(begun) == 30
    with ThreadPoolExecutor(1) as other:
        assert torch.get_num_threads() == other.submit(torch.get_num_threads).result() == 3


def test_a_chunk_that_fails_stops_the_rest(three_threads):
    begun = []

    def work(chunk):
        begun.append(chunk)
        return 1 / chunk.start

    with pytest.raises(ZeroDivisionError):
        list(side_by_side("cpu", work, [slice(n, n + 1) for n in range(30)]))
    assert len(begun) <= 7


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
