"""Train our model in a minimal DeepSpeed loop, on ready tensors with no schedule or checks.

It takes pretrain's flags, and builds the same model and DeepSpeed settings from them.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from vitscale.cli.parser import Parser
from vitscale.config.layout import derive_layout
from vitscale.engine.internals import disable_shared_memory_op
from vitscale.engine.world import join_world
from vitscale.model import VisionTransformer
from vitscale.training.configuration import run_config
from vitscale.training.devices import peak_memory


def main() -> None:
    import deepspeed  # It must come after vitscale.engine, which names the accelerator.

    parser = Parser()
    parser.add_run_settings()
    config, world = run_config(parser.parse(sys.argv[1:])), join_world()
    layout = derive_layout(config, world.ranks, world.device.type == "cuda")
    model = VisionTransformer(config.model)
    if layout.compiles:
        model.compile_blocks()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    disable_shared_memory_op()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=layout.deepspeed)

    size, samples = config.model.image_size, layout.micro_batch_size
    images = torch.randn(samples, size, size, 3, device=world.device).permute(0, 3, 1, 2)
    labels = torch.randint(config.model.classes, (samples,), device=world.device)
    with Path(config.output, "metrics.jsonl").open("a", buffering=1) as metrics:
        while True:
            start = time.perf_counter()
            for _ in range(config.log.every * layout.accumulation):
                loss = F.cross_entropy(engine(images), labels)
                engine.backward(loss)
                engine.step()
            loss.item()
            rate = config.log.every * config.train.batch_size / (time.perf_counter() - start)
            line = {"images_per_s": rate, "peak_memory_gib": peak_memory(world.device) / 2**30}
            if world.is_first:
                metrics.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
