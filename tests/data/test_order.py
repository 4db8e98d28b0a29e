import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vitscale.data.order import Order


@given(st.integers(1, 5000), st.integers(0, 2**32), st.integers(0, 10**6))
def test_an_epoch_is_a_permutation(samples, seed, epoch):
    order = Order(samples, 1, seed).samples_at(epoch, np.arange(samples))
    assert sorted(order) == list(range(samples))


def test_the_order_never_changes():
    """A checkpoint holds only the step, so a new order would replay and skip its samples."""
    order = Order(14_197_122, 4096, seed=1)
    assert order.locate(1_000_000) == (288, 7_340_032)
    assert order.samples_at(288, np.arange(3)).tolist() == [5082456, 5701679, 13443990]


def test_each_epoch_drops_another_tail():
    order = Order(103, 10, seed=0)
    tails = {frozenset(order.samples_at(epoch, np.arange(100, 103))) for epoch in range(20)}
    assert len(tails) == 20


def test_any_sample_is_as_likely_at_any_position():
    order, counts = Order(10, 1, seed=0), np.zeros((10, 10))
    for epoch in range(1000):
        counts[np.arange(10), order.samples_at(epoch, np.arange(10))] += 1
    assert ((counts - 100) ** 2 / 100).sum() < 130  # chi-squared, 81 degrees of freedom
