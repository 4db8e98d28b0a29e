"""How much work each case is, on a GPU, on a CPU, and at the toy size that only tries the code."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Model:
    name: str
    drop_path: float  # DeiT III's
    micro_batch_size: int
    with_drop_path: int  # the micro-batch then
    overrides: dict[str, object] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, object]:
        name = {} if self.overrides else {"model.name": self.name}
        return {**name, "model.num_classes": 1000, **self.overrides}


@dataclass(frozen=True)
class Sizes:
    models: tuple[Model, ...]
    rounds: int
    slow_rounds: int  # for drop path's larger micro-batch, and for whole steps
    steps_a_repeat: int
    photographs: int = 8192
    index_shard_size: int = 20_000
    index_shards: tuple[int, ...] = (1, 700, 7000)
    index_batches: int = 150
    compiler: str = "inductor"
    seconds_a_turn: float = 1.0  # of a lever
    of_levers: dict[str, object] = field(default_factory=dict)  # over their recipe


_TOY = {"model.image_size": 32, "model.patch_size": 8, "model.depth": 2}
TOY_MODEL = Model("toy", 0.5, 8, 8, {**_TOY, "model.width": 64, "model.heads": 2})

SIZES = {
    "gpu": Sizes(
        (Model("H/14", 0.6, 64, 128), Model("B/16", 0.2, 256, 256), Model("L/16", 0.45, 128, 128)),
        rounds=5,
        slow_rounds=3,
        steps_a_repeat=40,  # the warm-up must use up the batches that the workers made ahead
    ),
    "cpu": Sizes(
        (Model("B/16", 0.2, 4, 8), Model("L/16", 0.45, 2, 8), Model("H/14", 0.6, 1, 8)),
        rounds=3,
        slow_rounds=2,
        steps_a_repeat=1,
    ),
    "toy": Sizes(
        (TOY_MODEL,),
        rounds=2,
        slow_rounds=2,
        steps_a_repeat=2,
        photographs=16,
        index_shard_size=300,
        index_shards=(1, 10),
        index_batches=1,
        seconds_a_turn=0,
        of_levers=TOY_MODEL.overrides | {"train.batch_size": 8},
        compiler="aot_eager_decomp_partition",  # it traces and partitions, but builds no kernels
    ),
}
