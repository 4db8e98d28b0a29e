"""Train as launch/pretrain.py does, and write the bytes of rank 0's state into state.json."""

import gc
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from vitscale.cli import main
from vitscale.engine.engine import Engine


def state_bytes(engine: Engine) -> int:
    """Return the bytes of this rank's weights, gradients and optimiser state.

    It counts every tensor on the device that Python can reach, except images and the buffers for
    communication: buckets, gradients that are being sent, and stage 3's gathered weights.
    """
    gc.collect()
    tensors = [obj for obj in gc.get_objects() if type(obj) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    bucket = engine.layout.bucket
    storages = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()
        for tensor in tensors
        if tensor.device == engine.world.device
        and tensor.untyped_storage().nbytes() != bucket * tensor.element_size()
        and not _is_images(tensor)
    }
    for buffer in _communication_buffers(engine):
        storages.pop(buffer.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def _communication_buffers(engine: Engine) -> Iterator[torch.Tensor]:
    if not engine.exchange:
        return
    for _, gradient, shard, _ in engine.exchange._in_flight:
        yield from (gradient, shard)
    if engine.layout.stage == 3 and engine.world.ranks > 1:  # A single rank gathers nothing.
        yield from (flat.whole for flat in engine.flats)


def _is_images(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and (tensor.shape[-1] == 3 or tensor.stride(1) == 1)


def weigh_in_first_step(file: Path) -> None:
    """Make the first backward pass write the state's largest size into `file`.

    The gradients are largest either just before they are reduced or just after, depending on the
    ZeRO stage, so the state is weighed at both moments.
    """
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
