"""A DeepSpeed engine that behaves alike in every stage and precision."""

import copy
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from vitscale.config import OptimConfig
from vitscale.config.layout import Layout
from vitscale.engine import internals
from vitscale.engine.by_tensor import ByTensor
from vitscale.engine.optimizers import create_optimizer
from vitscale.engine.state import TrainingState, share_of_frozen
from vitscale.engine.world import World
from vitscale.launcher import cpus_per_rank
from vitscale.model.network import Unit


class Engine:
    def __init__(self, module: nn.Module, optim: OptimConfig, layout: Layout, world: World) -> None:
        self.module = module
        self.layout = layout
        self.world = world
        shapes = {name: tuple(p.shape) for name, p in module.named_parameters()}
        # DeepSpeed rounds the weights to bf16 before it makes its masters of them.
        exact = module.state_dict() if layout.precision == "bf16" else None
        frozen = share_of_frozen(module, world)
        self._clip = optim.clip
        self._micro_steps = 0
        if layout.stage == 3:
            _gather_by_block(module)
        internals.disable_shared_memory_op()
        self.optimizer: Any = create_optimizer(module, optim)
        self._engine, *_ = deepspeed.initialize(
            model=module, optimizer=self.optimizer, config=copy.deepcopy(layout.deepspeed)
        )
        self.state = TrainingState(self._engine, shapes, frozen, optim, world)
        if world.device.type == "cuda" and internals.masters(self._engine)[0].is_cpu:
            torch.set_num_threads(cpus_per_rank())  # torchrun leaves an offloaded step only one
        if isinstance(self.optimizer, ByTensor):
            self.optimizer.bind(internals.fragments(self._engine), world if layout.stage else None)
        if exact:
            self.state.restore(lambda _, name: exact[name], lambda _: ["weights"], 0)

    def __call__(self, *inputs: Any) -> Any:
        """The module's forward pass. In stage 3 all ranks must make it together."""
        return self._engine(*inputs)

    def train(self, mode: bool = True) -> None:
        self._engine.train(mode)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a micro-batch's mean loss."""
        self._engine.backward(loss)
        self._micro_steps += 1
        if self._micro_steps % self.layout.accumulation:
            self._engine.step()  # between updates it only counts

    def update(self, lr: float) -> Tensor:
        """Clip and step. Returns the norm before clipping; if not finite, no step was made."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        is_wrapped = self._engine.optimizer is not self.optimizer
        norm = self._update_wrapped() if is_wrapped else self._update_unwrapped()
        self.state.update_ema()
        return norm

    def _update_wrapped(self) -> Tensor:
        self._engine.step()
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else torch.inf
        return torch.as_tensor(norm, dtype=torch.float32).reshape(()).to(self.world.device)

    def _update_unwrapped(self) -> Tensor:
        """In stage 0 with fp32 weights, DeepSpeed reports no norm and applies a NaN."""
        gradients = [p.grad for p in self.module.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        # A fused optimiser reads these two on the device, so the host doesn't wait for the norm.
        self.optimizer.found_inf = (~norm.isfinite()).float()
        if self._clip:
            self.optimizer.grad_scale = ((norm + 1e-6) / self._clip).clamp(min=1)
        self._engine.step()
        return norm

    def close(self) -> None:
        self._engine.destroy()


def _gather_by_block(module: nn.Module) -> None:
    """In stage 3. Hooks inside a block would break its compiled graph."""
    for block in filter(lambda inner: isinstance(inner, Unit), module.modules()):
        set_z3_leaf_module(block, True)
        # DeepSpeed frees the weights once the input has its gradient: at once, if it needs none.
        if any(parameter.requires_grad for parameter in block.parameters()):
            block.register_forward_pre_hook(_ask_for_input_gradient)


def _ask_for_input_gradient(block: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    (tokens,) = inputs
    is_lacking = torch.is_grad_enabled() and not tokens.requires_grad
    return (tokens.detach().requires_grad_(),) if is_lacking else None
