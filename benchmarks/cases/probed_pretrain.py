"""launch/pretrain.py, but rank 0 also weighs its training state, in the first step."""

import gc
import json
import sys
from pathlib import Path

import torch

from vitscale.cli import main
from vitscale.engine.engine import Engine


def state_bytes(engine: Engine) -> int:
    """Every tensor on the device that Python can reach, but for buckets and what is being sent."""
    gc.collect()
    tensors = [
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    ]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    bucket = engine.layout.bucket
    storages = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()
        for tensor in tensors
        if tensor.device == engine.world.device
        and tensor.untyped_storage().nbytes() != bucket * tensor.element_size()
        and not _is_images(tensor)
    }
    for _, gradient, shard, _ in engine.exchange._in_flight if engine.exchange else ():
        storages |= {gradient.data_ptr(): 0, shard.data_ptr(): 0}
    return sum(storages.values())


def _is_images(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and (tensor.shape[-1] == 3 or tensor.stride(1) == 1)


def weigh_in_first_step(file: Path) -> None:
    """Gradients are at their most just before they are reduced, or just after, by the stage."""
    backward = Engine.backward

    def first_backward(engine: Engine, loss: torch.Tensor) -> None:
        Engine.backward, weighed = backward, []
        last_to_learn = engine.flats[0].parameter
        hook = last_to_learn.register_hook(lambda _: weighed.append(state_bytes(engine)))
        backward(engine, loss)
        hook.remove()
        if engine.world.is_first:
            file.write_text(json.dumps(max(*weighed, state_bytes(engine))))

    Engine.backward = first_backward


if __name__ == "__main__":
    weigh_in_first_step(Path(sys.argv[sys.argv.index("--output") + 1], "state.json"))
    main(["pretrain", *sys.argv[1:]])
