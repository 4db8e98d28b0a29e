import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import images, logits_and_gradients, small_model
from tests.support.peers import mask_branches, timm_twin
from vitscale.model import RandomKey
from vitscale.model.drop_path import choose_kept, keep_mask, most_kept

KEEP = np.array([0.05, 0.4, 0.55, 0.8, 1.0])


@given(st.integers(0, 2**32), st.integers(0, 10**7), st.integers(0, 60), st.integers(1, 40))
def test_a_micro_batch_sees_its_slice_of_the_global_choice(seed, step, first, count):
    whole = keep_mask(RandomKey(seed, step, 0), 100, KEEP)
    part = keep_mask(RandomKey(seed, step, first), count, KEEP)
    assert (part == whole[:, first : first + count]).all()


@given(st.integers(0, 10**7), st.integers(0, 30), st.integers(1, 30))
def test_every_rank_keeps_the_same_count_to_within_one(step, rank, groups):
    count = 8 * groups
    kept = keep_mask(RandomKey(0, step, rank * count), count, KEEP).sum(axis=1)
    assert (np.abs(kept - count * KEEP) < 1).all()


@given(st.integers(0, 10**7), st.integers(1, 70), st.floats(0.01, 1))
def test_no_micro_batch_keeps_more_than_the_bound(step, count, keep):
    whole = keep_mask(RandomKey(0, step, 0), 16 * count, np.full(20, keep))
    most, bound = whole.reshape(20, 16, count).sum(axis=2).max(), most_kept(count, keep)
    assert most <= bound <= count
    assert count % 8 or bound == np.ceil(count * keep - 1e-9)


@given(st.integers(0, 10**7), st.integers(0, 20), st.integers(1, 40))
def test_static_shapes_are_fixed_and_keep_the_same_samples(step, rank, count):
    key, cpu = RandomKey(0, step, rank * count), torch.device("cpu")
    branches = choose_kept(1 - KEEP[:-1], count, key, cpu, compiled=False, static=True)
    masks = keep_mask(key, count, 1 - (1 - KEEP[:-1]))
    for kept, mask, keep in zip(branches, masks, KEEP, strict=False):
        assert len(kept.rows) == most_kept(count, keep)
        assert kept.rows[kept.scale > 0].tolist() == np.flatnonzero(mask).tolist()


def test_each_position_is_kept_at_the_rate_and_branches_are_independent():
    masks = np.array([keep_mask(RandomKey(0, step, 0), 11, KEEP) for step in range(4000)])
    assert np.abs(masks.mean(axis=0) - KEEP[:, None]).max() < 0.03
    both = (masks[:, 1] & masks[:, 2]).mean()
    assert both == pytest.approx(KEEP[1] * KEEP[2], abs=0.01)


@pytest.mark.parametrize(
    ("fields", "rates", "count"),
    [
        ({"drop_path": 0.5}, [0.5] * 3, 6),
        ({"drop_path": 0.6, "drop_path_by_depth": "linear", "pool": "mean"}, [0, 0.3, 0.6], 6),
        ({"drop_path": 0.9, "layer_scale": 0.5}, [0.9] * 3, 1),  # most branches keep nothing
    ],
    ids=str,
)
@pytest.mark.parametrize("static", [False, True], ids=["kept only", "padded"])
def test_skipping_samples_equals_masking_them(fields, rates, count, static):
    model, key = small_model(**fields), RandomKey(3, 7, 5 * count)
    for block in model.blocks:
        block.static_shapes = static
    twin = timm_twin(model)
    mask_branches(twin, rates, key, count)
    torch.testing.assert_close(
        logits_and_gradients(model, images(count), key), logits_and_gradients(twin, images(count))
    )


def test_on_its_own_the_model_draws_from_torchs_generator():
    model = small_model(drop_path=0.5)

    def logits(seed):
        torch.manual_seed(seed)
        return model(images())

    assert torch.equal(logits(0), logits(0))
    assert not torch.equal(logits(0), logits(1))
    torch.testing.assert_close(model.eval()(images()), timm_twin(model)(images()))


def test_the_choices_are_those_that_stored_runs_were_made_with():
    kept = keep_mask(RandomKey(3, 1000, 21), 12, np.array([0.4, 0.8]))
    assert ["".join(map(str, row.astype(int))) for row in kept] == ["011001110010", "111111110101"]
