"""What makes a step fast on a GPU leaves its values alone. These are CPU ranks, in fp32."""

import os
import time
from collections import Counter
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.support.marks import slow
from tests.support.peers import assert_follows_plain_torch, plain_run, timm_twin
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    assert_same_run,
    column,
    final_weights,
    in_training,
    metrics,
    objective_with_random_head,
    poison,
    randomise_heads,
    self_checks,
    shipped_with,
    tiny_config,
    train,
)
from vitscale.data.pipeline.batches import TrainBatches
from vitscale.engine import graphs
from vitscale.engine.exchange import Exchange
from vitscale.errors import UserError
from vitscale.training.loop import pretrain

GRAPHS = {"train.cuda_graphs": True}
AUTOCAST = {"torch_autocast": {"enabled": True}}
ACCUMULATING = EVERYTHING_RANDOM | {"train.micro_batch_size": 3, "model.depth": 3}
TWO_BLOCKS_GATHERED = {"stage3_max_live_parameters": 11_000}


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        ("zero2", {"reduce_bucket_size": 1}),  # a flat for each block
        slow(
            "zero1", {"reduce_bucket_size": 10_000, "overlap_comm": False}
        ),  # two blocks, then one
        ("zero2", {"reduce_scatter": False}),
        ("zero3", TWO_BLOCKS_GATHERED),
        slow("zero1", {"reduce_scatter": False, "reduce_bucket_size": 1}),
        slow("zero3", {"reduce_scatter": False}),
        slow("zero3", {"overlap_comm": False, "stage3_max_reuse_distance": 0}),
    ],
    ids=str,
)
def test_every_way_to_exchange_follows_plain_torch(stage, zero, train_shards, tmp_path):
    flags = ACCUMULATING | {"ds_config": shipped_with(stage, tmp_path, zero_optimization=zero)}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(2, config), config)


@pytest.mark.parametrize("stage", [slow("zero1"), "zero2", "zero3"])
def test_bf16_linears_with_fp32_masters_follow_plain_autocast(stage, train_shards, tmp_path):
    """At this learning rate most updates are too small for bf16, so the masters must be fp32."""
    flags = {"ds_config": shipped_with(stage, tmp_path, **AUTOCAST), "optim.lr": 1e-4}
    flags |= {"model.layer_scale": 0.5, "optim.eps": 1e-3}  # above bf16's noise in the keys' bias
    config = tiny_config(train_shards, tmp_path / "run", flags)
    torch.manual_seed(0)
    twin = timm_twin(objective_with_random_head(config).model)
    first = {name: tensor.clone() for name, tensor in twin.state_dict().items()}
    forward = torch.autocast("cpu")(twin.forward)
    twin.forward = lambda images: forward(images).float()

    losses, _, expected = plain_run(config, model=twin)
    folder = train(2, config)
    assert column(folder, "loss") == pytest.approx(losses, abs=0.01)
    for name, ours in final_weights(folder).items():
        assert (ours - expected[name]).norm() < 0.1 * (expected[name] - first[name]).norm(), name


@pytest.mark.parametrize(
    ("stage", "zero", "wire"),
    [
        ("zero2", {}, "fp32"),
        slow("zero2", {}, "bf16"),
        slow("zero1", {"reduce_scatter": False}, "bf16"),
        slow("zero2", {"reduce_scatter": False}, "fp32"),
        *(slow(stage, {}, "bf16") for stage in ("zero0", "zero3_offload")),
    ],
    ids=str,
)
def test_gradients_are_reduced_in_the_type_that_is_asked_for(
    stage, zero, wire, train_shards, tmp_path
):
    sections = AUTOCAST | {"zero_optimization": zero}
    sections |= {"communication_data_type": wire} if wire == "bf16" else {}
    flags = {"ds_config": shipped_with(stage, tmp_path, **sections)}
    config = tiny_config(train_shards, tmp_path / "run", flags)

    def rank():
        randomise_heads()
        with torch.profiler.profile(record_shapes=True) as profile:
            pretrain(config)
        reduced = Counter()
        for event in profile.profiler.kineto_results.events():
            if event.name() == "gloo:all_reduce" and event.shapes()[0]:
                reduced[event.dtypes()[0]] += event.shapes()[0][0]
        return reduced

    reduced = run_ranks(2, rank)[0]
    kind = {"fp32": "float", "bf16": "c10::BFloat16"}[wire]
    assert reduced[kind] > 0.99 * reduced.total()
    assert column(tmp_path / "run", "loss") == pytest.approx(plain_run(config)[0], abs=0.05)


@pytest.mark.parametrize(
    ("stage", "flags"),
    [
        ("zero2", {"model.recompute": "cheap"}),
        slow("zero0", {"train.micro_batch_size": 6}),
        ("zero3", {"model.recompute": "mlp"}),
        slow("zero1", {"model.recompute": "full"}),
    ],
    ids=str,
)
def test_static_buffers_get_each_steps_inputs(stage, flags, train_shards, few_val_shards, tmp_path):
    flags = ACCUMULATING | GRAPHS | flags
    flags |= {"ds_config": shipped_with(stage, tmp_path, zero_optimization=TWO_BLOCKS_GATHERED)}
    flags |= {"data.val": str(few_val_shards), "eval.every": 4, "optim.ema": 0.9}
    config = tiny_config(train_shards, tmp_path / "run", flags)

    def rank():
        randomise_heads()
        replays, replay = [], graphs.Graph.replay
        graphs.Graph.replay = lambda graph: replays.append(replay(graph))
        pretrain(config)
        return len(replays)

    passes = 1 + 10 * 6 // config.train.micro_batch_size  # the first is the check
    assert run_ranks(2, rank) == [2 * 3 * passes] * 2
    assert_follows_plain_torch(tmp_path / "run", config)


@pytest.mark.parametrize(
    "flags",
    [
        slow({"objective.name": "mae", "model.positions": "sincos", "model.patch_dropout": 0}),
        {"model.positions": "rope", "model.rope_rescale": 2, "model.width": 24}
        | {"model.patch_dropout": 0.25, "model.qkv_bias": "qv"},
        slow(
            {
                "model.positions": "rope",
                "model.rope_rescale": 2,
                "model.width": 24,
                "model.drop_path": 0,
            }
        ),
        slow({"model.freeze": 2}),
        {"model.dropout": 0.2, "model.recompute": "mlp"},
        slow({"model.drop_path_by_depth": "linear", "model.positions": "2d"}),
    ],
    ids=str,
)
def test_graphs_change_no_value_of_other_models(flags, train_shards, tmp_path):
    flags = {"model.drop_path": 0.3, "model.depth": 3} | flags
    ordinary = train(1, tiny_config(train_shards, tmp_path / "ordinary", flags))
    graphed = train(1, tiny_config(train_shards, tmp_path / "graphed", flags | GRAPHS))
    assert column(graphed, "loss") == pytest.approx(column(ordinary, "loss"), abs=1e-5)
    torch.testing.assert_close(final_weights(graphed), final_weights(ordinary), atol=1e-5, rtol=0)


def test_a_graphed_run_skips_a_bad_first_step_and_resumes_bit_for_bit(train_shards, tmp_path):
    flags = ACCUMULATING | GRAPHS
    unbroken = train(2, tiny_config(train_shards, tmp_path / "unbroken", flags), poison({1}))
    stopping = tiny_config(train_shards, tmp_path / "broken", flags | {"train.stop_at": 5})
    train(2, stopping, poison({1}))
    assert_same_run(train(2, tiny_config(train_shards, tmp_path / "broken", flags)), unbroken)
    assert [line["step"] for line in metrics(unbroken, "skipped")] == [1]


@pytest.mark.parametrize("stale", [slow("_fill"), "_indices"])
def test_graphs_with_a_stale_buffer_on_one_rank_are_turned_off_on_all(
    stale, train_shards, tmp_path
):
    def prepare():
        indices, calls = graphs._indices, count()

        def only_as_recorded(options):
            is_replay = next(calls) >= 3
            return [[0 * t if is_replay else t for t in group] for group in indices(options)]

        if os.environ["RANK"] == "1":
            setattr(graphs, stale, {"_fill": lambda *_: None, "_indices": only_as_recorded}[stale])

    config = tiny_config(train_shards, tmp_path, ACCUMULATING | GRAPHS)
    assert_follows_plain_torch(train(2, config, prepare), config)
    ((fallback,),) = (check["fallbacks"] for check in self_checks(tmp_path))
    assert fallback["what"] == "CUDA graphs"
    assert fallback["why"].startswith("On rank 1, a replayed pass differs")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (GRAPHS | {"ds_config": "zero3_offload"}, "needs weights that stay in place"),
        ({"train.fp8": True}, "widths that 16 divides, not 20"),
    ],
    ids=str,
)
def test_a_lever_that_cannot_work_is_refused(flags, message, train_shards, tmp_path):
    with pytest.raises(UserError, match=message):
        train(1, tiny_config(train_shards, tmp_path, flags))


@pytest.mark.parametrize("stage", ["zero2", slow("zero3")])
def test_fp8_rounds_more_than_bf16_but_stays_close(stage, train_shards, few_val_shards, tmp_path):
    flags = EVERYTHING_RANDOM | {"ds_config": shipped_with(stage, tmp_path, **AUTOCAST)}
    flags |= {"model.width": 32, "data.val": str(few_val_shards)}
    config = tiny_config(train_shards, tmp_path / "fp8", flags | {"train.fp8": True})
    in_bf16 = train(2, tiny_config(train_shards, tmp_path / "bf16", flags))
    exact = torch.tensor(plain_run(config)[0])
    fp8_error, bf16_error = (
        (torch.tensor(column(folder, "loss")) - exact).abs().mean()
        for folder in (train(2, config), in_bf16)
    )
    assert bf16_error < fp8_error < 0.05
    assert final_weights(tmp_path / "fp8").keys() == final_weights(in_bf16).keys()


@pytest.mark.parametrize(
    ("part", "ranks"), [("loader_wait", 2), ("network_wait", 2), ("kernels", 1)]
)
def test_a_report_puts_the_last_ranks_delay_in_its_part_of_the_step(
    part, ranks, train_shards, tmp_path
):
    """A sleep lasts at least its time, so a busy machine can't fail this."""
    delay_ms = 100

    def sleep(*_):
        time.sleep(delay_ms / 1e3)

    def delay_the_last_rank():
        make, wait = TrainBatches._make, Exchange._wait
        if part == "kernels":
            in_training(sleep)()
        elif part == "loader_wait" and os.environ["RANK"] == "1":
            TrainBatches._make = lambda *args: sleep() or make(*args)
        elif part == "network_wait" and os.environ["RANK"] == "1":
            Exchange._wait = lambda exchange, work: wait(
                exchange, SimpleNamespace(wait=lambda: sleep() or work.wait())
            )

    config = tiny_config(train_shards, tmp_path, {"train.duration": 3})
    # The loader is a batch ahead, so the last step waits for none.
    for line in metrics(train(ranks, config, delay_the_last_rank), "loss")[:-1]:
        assert line[f"{part}_ms"] >= delay_ms
        assert line["step_ms"] == pytest.approx(12e3 / line["images_per_s"])
        if part != "kernels":
            assert min(line["loader_wait_ms"], line["network_wait_ms"]) > 0
            assert line["kernels_ms"] <= max(0, line["step_ms"] - delay_ms)


def test_deepspeeds_collectives_have_our_time_out(train_shards, tmp_path):
    def rank():
        from deepspeed.utils import groups

        pretrain(tiny_config(train_shards, tmp_path, {"train.duration": 4}))
        return groups._get_data_parallel_group()._get_backend(torch.device("cpu")).options._timeout

    assert run_ranks(2, rank) == [timedelta(minutes=60)] * 2


def test_stage_3_gathers_alike_in_whatever_order_a_rank_lists_its_parameters(
    train_shards, tmp_path
):
    """DeepSpeed keeps them in a set, and has the first one gather them all."""

    def in_opposite_orders():
        from deepspeed.runtime.zero.partitioned_param_coordinator import (
            PartitionedParameterCoordinator,
        )

        name = "_PartitionedParameterCoordinator__all_gather_params_"
        gather, backwards = (
            getattr(PartitionedParameterCoordinator, name),
            os.environ["RANK"] == "1",
        )

        def ordered(self, parameters, *args, **options):
            in_order = sorted(parameters, key=lambda p: p.requires_grad, reverse=backwards)
            return gather(self, in_order, *args, **options)

        setattr(PartitionedParameterCoordinator, name, ordered)

    flags = {"ds_config": shipped_with("zero3", tmp_path), "model.freeze": 1}
    alone = train(1, tiny_config(train_shards, tmp_path / "one", flags))
    both = train(2, tiny_config(train_shards, tmp_path / "two", flags), in_opposite_orders)
    assert column(both, "loss") == pytest.approx(column(alone, "loss"), abs=1e-5)
