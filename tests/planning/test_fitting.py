import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.marks import shares_traces
from vitscale.config import load_config
from vitscale.config.phases import phases_of
from vitscale.planning.fitting import LEVELS, choose_fit, choose_graphs, ways_to_save_memory
from vitscale.planning.hardware import GIB, GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.workload import Workload

pytestmark = shares_traces


def workload(ranks=8, **flags):
    flags = {name.replace("__", "."): value for name, value in flags.items()}
    config = load_config([], {"model.name": "H/14", "train.batch_size": 4096} | flags, demo=False)
    return Workload.of(config, ranks, on_gpu=True)


def need(workload, fit, **changes):
    return predict_memory(workload.fitted(fit.model_copy(update=changes))).total


MODELS = [("B/16", 448, 0), ("H/14", 224, 0), ("H/14", 224, 0.5)]  # each takes seconds to trace

workloads = st.builds(
    lambda model, **flags: workload(
        **dict(zip(["model__name", "model__image_size", "model__drop_path"], model, strict=True)),
        **flags,
    ),
    model=st.sampled_from(MODELS),
    ranks=st.sampled_from([1, 4, 64]),
    train__batch_size=st.sampled_from([64, 960, 4096]),
    ds_config=st.sampled_from(["zero0", "zero1", "zero2", "zero3", "zero2_bf16", "zero3_offload"]),
)


@given(workloads, st.integers(2 * GIB, 80 * GIB))
def test_the_choice_fits_and_nothing_cheaper_would(workload, usable):
    fit, local_batch = choose_fit(workload, usable), workload.layout.local_batch
    size = fit.micro_batch_size
    assert local_batch % size == 0
    if need(workload, fit) > usable:
        assert (size, fit.recompute, fit.recompute_blocks) == (1, "full", None)
    elif fit.recompute == "none":
        larger = [n for n in range(size + 1, local_batch + 1) if local_batch % n == 0]
        assert all(need(workload, fit, micro_batch_size=n) > usable for n in larger)
    else:
        lower = LEVELS[LEVELS.index(fit.recompute) - 1]
        assert need(workload, fit, recompute=lower, recompute_blocks=None) > usable
        blocks = fit.recompute_blocks or workload.model.depth
        assert need(workload, fit, recompute_blocks=blocks - 1) > usable


def test_accumulating_comes_before_recomputing_until_the_micro_batch_gets_small():
    chosen = [choose_fit(workload(), gib * GIB) for gib in (70, 40, 20, 12, 8.5, 6)]
    assert [(fit.micro_batch_size, fit.recompute) for fit in chosen] == [
        (128, "none"),
        (64, "none"),
        (32, "none"),
        (32, "cheap"),
        (32, "mlp"),
        (32, "full"),
    ]


def test_what_the_user_sets_is_kept():
    fit = choose_fit(workload(train__micro_batch_size=256), 70 * GIB)
    assert (fit.micro_batch_size, fit.recompute) == (256, "cheap")
    fit = choose_fit(workload(model__recompute="mlp", model__recompute_blocks=30), 70 * GIB)
    assert (fit.micro_batch_size, fit.recompute, fit.recompute_blocks) == (256, "mlp", 30)
    fit = choose_fit(workload(train__micro_batch_size=512, model__recompute="none"), GIB)
    assert (fit.micro_batch_size, fit.recompute) == (512, "none")


@pytest.mark.parametrize(
    ("ranks", "flags", "has_graphs"),
    [
        (512, {}, True),
        (64, {"ds_config": "zero3", "train__batch_size": 512}, True),
        (512, {"ds_config": "zero3"}, False),  # The network is the limit.
        (8, {}, False),  # The kernels are the limit.
        (512, {"train__cuda_graphs": False}, False),
        (8, {"train__cuda_graphs": True}, True),
        (512, {"ds_config": "zero3_offload"}, False),
        (512, {"model__dropout": 0.1, "model__recompute": "cheap", "model__depth": 2}, True),
    ],
    ids=str,
)
def test_graphs_are_chosen_where_the_host_is_the_limit(ranks, flags, has_graphs):
    assert with_graphs_chosen(workload(ranks, **flags), 70 * GIB).cuda_graphs == has_graphs


def test_graphs_are_not_chosen_where_they_would_not_fit():
    small = workload(512)
    assert not with_graphs_chosen(small, need(small, choose_fit(small, 70 * GIB))).cuda_graphs


def with_graphs_chosen(workload, usable):
    fit, phases = choose_fit(workload, usable), phases_of(workload.config, 100)
    return workload.fitted(choose_graphs(workload, fit, usable, GPUS["h100"], phases)).layout


def test_advice_names_the_next_flag_of_each_kind_with_what_it_would_need():
    given_flags = {"train__micro_batch_size": 16, "model__recompute": "cheap", "ds_config": "zero1"}
    ways = re.findall(r"--(\S+) (\S+) \((\S+) GiB", ways_to_save_memory(workload(**given_flags)))
    assert [way[:2] for way in ways] == [
        ("train.micro_batch_size", "8"),
        ("model.recompute", "mlp"),
        ("ds_config", "zero2"),
    ]
    for name, value, gib in ways:
        changed = workload(**given_flags | {name.replace(".", "__"): value})
        assert f"{predict_memory(changed).total / GIB:.1f}" == gib


def test_a_model_that_cant_reach_the_device_whole_fits_in_no_stage():
    huge = workload(ranks=1024, model__width=6144, model__depth=48, ds_config="zero3_offload")
    assert need(huge, choose_fit(huge, 70 * GIB)) > 4 * 21e9
