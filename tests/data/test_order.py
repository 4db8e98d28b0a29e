import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vitscale.data.sets.order import Order


@given(
    st.integers(1, 5000),
    st.integers(0, 2**32),
    st.integers(0, 10**6),
    st.sampled_from([1, 2, 7, 64]),
)
def test_an_epoch_is_a_permutation(samples, seed, epoch, run_length):
    order = Order(samples, 1, seed, run_length).samples_at(epoch, np.arange(samples))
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


def test_runs_are_neighbours_but_mixing_partners_are_not():
    order = Order(100_003, 64, seed=0, run_length=8)
    two_runs = order.samples_at(0, np.arange(16 * 100)).reshape(100, 8, 2)
    assert (np.diff(two_runs, axis=1) % order.samples == 1).all()
    assert (abs(np.diff(two_runs, axis=2)) >= 8).all()


def test_each_epoch_cuts_other_runs_and_drops_another_tail():
    order = Order(1003, 10, seed=0, run_length=8)
    tails = {frozenset(order.samples_at(epoch, np.arange(1000, 1003))) for epoch in range(20)}
    starts = {order.samples_at(epoch, np.arange(1))[0] % 8 for epoch in range(60)}
    assert (len(tails), len(starts)) == (20, 8)


@given(st.integers(12, 400), st.integers(1, 12), st.integers(2, 5), st.sampled_from([1, 4]))
def test_with_repeats_an_epoch_is_the_next_share_of_the_order(samples, batch, repeats, run_length):
    order, plain = (Order(samples, batch, 0, run_length, r) for r in (repeats, 1))
    positions = np.arange(order.steps_per_epoch * batch)
    for turn in range(2):
        epochs = [order.samples_at(turn * repeats + e, positions) for e in range(repeats)]
        seen, expected = np.concatenate(epochs), plain.samples_at(turn, positions)
        assert list(dict.fromkeys(seen)) == list(expected)
        assert set(np.bincount(seen)) <= {0, repeats}
        paired = seen[: len(positions) // 2 * 2 * repeats]
        assert (paired[1:] != paired[:-1]).all()  # so no sample is mixed with itself
