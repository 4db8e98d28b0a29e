"""Several training sets with weights, and class-balanced sampling."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import tiny_config
from tests.support.shards import (
    flat_png,
    named_contents,
    open_samples,
    write_files,
    write_labelled,
    write_tar,
)
from vitscale import UserError
from vitscale.data.sets.matching import match_to_model, with_classes
from vitscale.data.sets.opening import open_data
from vitscale.data.sets.pack import pack
from vitscale.data.sets.sampling import order_of

SIZES = {"first": {"owl": 64, "elk": 16}, "second": {"yak": 4, "owl": 16}}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Write a folder and shards. Each image has a grey level of its own."""
    folder, greys = tmp_path_factory.mktemp("sets"), iter(range(100, 200))
    paths = (f"{s}/{c}/{n}.png" for s in SIZES for c in SIZES[s] for n in range(SIZES[s][c]))
    write_files(folder, {path: flat_png(next(greys)) for path in paths})
    pack(folder / "second", folder / "packed", 8, workers=1)
    return [str(folder / "first"), str(folder / "packed")]


def opened(paths, **data):
    flags = {f"data.{name}": value for name, value in ({"train": paths} | data).items()}
    config = tiny_config("", flags=flags | {"model.num_classes": None, "train.batch_size": 10})
    config, train, _ = with_classes(config, *open_data(config.data))
    return train, order_of(train, config)


def test_classes_are_joined_by_name(sets):
    samples, _ = opened(sets, weights=[1, 1])
    names = ["owl"] * 64 + ["elk"] * 16 + ["yak"] * 4 + ["owl"] * 16
    assert samples.class_names == ["elk", "owl", "yak"]
    assert dict(named_contents(samples)) == {flat_png(100 + n): c for n, c in enumerate(names)}


@given(weight=st.integers(1, 99), epochs=st.integers(1, 6), balance=st.sampled_from([0, 0.5, 1]))
def test_each_set_has_its_part_and_no_sample_comes_again_before_its_fellows(
    weight, epochs, balance, sets
):
    samples, order = opened(sets, weights=[weight, 100 - weight], balance=balance)
    drawn = np.concatenate([order.samples_at(epoch, np.arange(100)) for epoch in range(epochs)])
    assert (drawn < 80).sum() / epochs == pytest.approx(weight, abs=2 * bool(balance))
    groups = 2 * samples.classes_of(slice(None)) * bool(balance) + (np.arange(100) < 80)
    visits = np.bincount(drawn, minlength=100)
    assert all(np.ptp(visits[groups == group]) <= 1 for group in set(groups))
    some = np.array([97, 3, 41])  # asked for alone, as a rank does
    assert order.samples_at(epochs - 1, some).tolist() == drawn[-100:][some].tolist()


@pytest.mark.parametrize(("balance", "owls"), [(1, 40), (0.5, 53)])
def test_balance_draws_classes_by_a_power_of_their_size(balance, owls, sets):
    samples, order = opened(sets[:1], balance=balance)
    drawn = Counter(samples.classes_of(order.samples_at(3, np.arange(80))).tolist())
    assert drawn == {0: 80 - owls, 1: owls}


def test_what_cannot_be_joined_is_refused_and_the_advice_mends_it(sets, tmp_path):
    with pytest.raises(UserError, match="1 weights for the 2 entries"):
        opened(sets, weights=[1])
    both = [sets[0], str(write_labelled(tmp_path / "0.tar", [0, 1]))]
    with pytest.raises(UserError, match=r"has only numbers.* data\.classes"):
        opened(both, weights=[1, 1])
    (tmp_path / "classes").write_text("yak\nowl\nelk\n")
    samples, _ = opened(both, weights=[1, 1], classes=str(tmp_path / "classes"))
    assert Counter(name for _, name in named_contents(samples)) == {"owl": 65, "elk": 16, "yak": 1}


def test_lists_of_the_first_two_classes_are_not_taken_for_marks(tmp_path):
    files = {"png": flat_png(), "cls": b"a|b"}
    members = [(f"{n}.{suffix}", content) for n in range(5) for suffix, content in files.items()]
    paths = [str(write_tar(tmp_path / f"{n}.tar", members)) for n in range(2)]
    samples, _ = opened(paths, weights=[1, 1], task="multi_label")
    assert samples.targets(np.arange(10)).tolist() == [[1, 1]] * 10


def test_matching_a_set_leaves_it_as_it_was_opened(sets):
    train, val = open_samples(sets[1]), open_samples(sets[1], role="val")
    matched, names = match_to_model(val, ["ant", "yak", "owl"], 3)
    assert (matched.class_names, matched.outputs) == (names, 3)
    assert (val.class_names, val.outputs) == (["owl", "yak"], 0)
    assert (matched.classes_of(slice(None)) == 2 - val.classes_of(slice(None))).all()
    assert matched.fingerprint == val.fingerprint == train.fingerprint
