"""Flat parameters: DeepSpeed is given a few long tensors, and the layers get views of them.

DeepSpeed's Python runs for each parameter that it sees, several times a step. With 456 of them,
that takes longer than H/14's kernels.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitscale.config.layout import Layout
from vitscale.errors import UserError
from vitscale.model.network import Unit, networks_linears

FLATS = "engine_flats"
_ALIGNMENT = 64  # In elements. Matmuls and compiled kernels are slower at an unaligned address.
_UNBOUND = torch.empty(0)  # A layer would take None to mean that it has no such parameter.


@dataclass(frozen=True)
class Member:
    """One of the model's own parameters, and where it is stored in its flat."""

    name: str
    layer: nn.Module
    attribute: str
    shape: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape)


class Flat:
    """One long parameter that replaces those in `named`.

    They leave their layers' `parameters()`.
    """

    def __init__(
        self,
        root: nn.Module,
        named: list[str],
        dtype: torch.dtype,
        is_of_units: bool,
        layout: Layout,
    ) -> None:
        self.is_of_units = is_of_units
        self.members: list[Member] = []
        for name in named:
            path, _, attribute = name.rpartition(".")
            offset = _round_up(self.members[-1].end, _ALIGNMENT) if self.members else 0
            shape = tuple(root.get_parameter(name).shape)
            self.members.append(Member(name, root.get_submodule(path), attribute, shape, offset))
        # Every rank's shard has the same length, so DeepSpeed adds no padding of its own.
        self.length = _round_up(self.members[-1].end, _ALIGNMENT * layout.ranks)
        starts = [member.offset for member in self.members[1:]] + [self.length]
        self._gaps = [
            slice(m.end, n) for m, n in zip(self.members, starts, strict=True) if m.end < n
        ]
        self._geometry = [
            (m.shape, torch.empty(m.shape, device="meta").stride(), m.offset) for m in self.members
        ]

        originals = [root.get_parameter(name).detach() for name in named]
        self.is_frozen = not root.get_parameter(named[0]).requires_grad
        self.parameter = nn.Parameter(self._join(originals, dtype), not self.is_frozen)
        for member in self.members:
            delattr(member.layer, member.attribute)
        self.unbind()
        self._stays_in_place = not layout.weights_move
        self._gathered: Tensor | None = None
        self._views: list[Tensor] = []
        self.is_bound = False  # Whether the layers have their weights in this forward pass.
        self.trains = False  # Whether that pass as a whole needs gradients.
        self.is_in_forward = False
        # In stage 3, it starts gathering the flat.
        self.fetch: Callable[[bool], None] | None = None
        # It is set while a gather is under way.
        self.await_weights: Callable[[], None] | None = None
        # It takes the gradient in DeepSpeed's place.
        self.divert: Callable[[Tensor], None] | None = None

    @property
    def whole(self) -> Tensor:
        """Return the weights that the layers compute with. Call `await_whole` first."""
        return self.parameter.data if self._gathered is None else self._gathered

    def place(self, gathered: Tensor) -> None:
        """Say where the weights will be gathered. In stage 3 the parameter itself is empty."""
        self._gathered, self._views = gathered, []

    def await_whole(self, backward: bool = False) -> None:
        """Gather the weights if need be, and wait for them."""
        if self.fetch:
            self.fetch(backward)
        self.settle()

    def bind(self) -> Sequence[Tensor]:
        """Give the layers their weights, with a gradient that leads back to the flat."""
        self.await_whole()
        self.assign(weights := _Split.apply(self.parameter, self))
        self.is_bound = True
        return weights

    def assign(self, weights: Sequence[Tensor]) -> None:
        for member, weight in zip(self.members, weights, strict=True):
            vars(member.layer)[member.attribute] = weight

    def unbind(self, stand_in: object = _UNBOUND) -> None:
        for member in self.members:
            vars(member.layer)[member.attribute] = stand_in

    def settle(self) -> None:
        """Wait for any gather that is under way."""
        if self.await_weights:
            self.await_weights()
            self.await_weights = None

    def views(self) -> list[Tensor]:
        views = self._views or self._split(self.whole)
        self._views = views if self._stays_in_place else []
        return views

    def _split(self, flat: Tensor) -> list[Tensor]:
        start = flat.storage_offset()
        return [flat.as_strided(shape, stride, start + at) for shape, stride, at in self._geometry]

    def gradient(self, member_gradients: Sequence[Tensor]) -> Tensor | None:
        """Join the members' gradients and cast them to the type of their sum, in one pass."""
        joined = self._join(member_gradients, self.parameter.grad_dtype)
        return self.divert(joined) if self.divert else joined

    def _join(self, tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Tensor:
        flat = tensors[0].new_empty(self.length, dtype=dtype)
        torch._foreach_copy_(self._split(flat), list(tensors))
        if self._gaps:
            torch._foreach_zero_([flat[gap] for gap in self._gaps])
        return flat


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, flat: Flat) -> tuple[Tensor, ...]:
        ctx.flat = flat
        # `.data` hides from autograd that these are views, or it would track each of them.
        return tuple(view.data for view in flat.views())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None]:
        return ctx.flat.gradient(gradients), None


def flatten(root: nn.Module, layout: Layout) -> list[Flat]:
    """Replace the trained parameters of `root` with flats, in the order of their first use.

    A flat has the kernels of one unit, or in stages 0 to 2 of as many as fill a bucket. The norms,
    the embeddings and the head belong to `root` itself. In stage 3, a unit that trains beside
    frozen kernels, as under LoRA, gets a flat of those too, since its backward pass needs them.
    """
    units = {name: unit for name, unit in root.named_modules() if isinstance(unit, Unit)}
    contents = [*_contents(root, units, layout), *_frozen_contents(units, layout)]
    flats = []
    users: dict[str, list[Flat]] = defaultdict(list)
    for owners, dtype, names in contents:
        flats.append(flat := Flat(root, names, dtype, owners != [""], layout))
        for owner in owners:
            users[owner].append(flat)
        if layout.weights_move:  # DeepSpeed gathers a module's parameters when it is called.
            # Use the same name in every block, or each would be compiled anew.
            name = f"{'frozen' if flat.is_frozen else 'flat'}_{str(dtype).removeprefix('torch.')}"
            root.get_submodule(owners[0]).register_parameter(name, flat.parameter)
    if not layout.weights_move:  # Nothing calls this list, so DeepSpeed gathers none of it.
        root.add_module(FLATS, nn.ParameterList(f.parameter for f in flats if not f.is_frozen))

    # Bind inside `forward`, not in a hook: a gradient must be whole before stage 3's hooks run.
    if layout.stage != 3:
        run = _with_weights
    else:
        run = _with_moving_weights if layout.weights_move else _with_fetched_weights
    for name, unit in units.items():
        if users[name]:
            vars(unit)["forward"] = partial(run, users[name], unit.forward)
    vars(root)["forward"] = partial(_from_root, flats, users[""], root.forward)
    _refuse_to_list_parameters(root, flats)
    return flats


def _refuse_to_list_parameters(root: nn.Module, flats: list[Flat]) -> None:
    """Make `parameters()` raise in a forward pass.

    The parameters have left their layers, so a penalty over them, or freezing them, would silently
    do nothing.
    """

    def listing(module: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
        if flats[0].is_in_forward:  # At other times it is DeepSpeed that asks.
            raise UserError(
                "In a run, a trained module can't list or freeze its parameters, which ZeRO "
                "shards. In score, read a layer's weight by name."
            )
        return nn.Module.parameters(module, recurse)

    layers = {member.layer for flat in flats for member in flat.members}
    for module in root.modules():
        if module is not root and not layers.isdisjoint(module.modules()):
            vars(module)["parameters"] = partial(listing, module)


def _contents(
    root: nn.Module, units: dict[str, Unit], layout: Layout
) -> Iterator[tuple[list[str], torch.dtype, list[str]]]:
    """Yield for each flat the modules that use it, its type, and its members' names."""
    unit_of = {layer: name for name, unit in units.items() for layer in unit.modules()}
    owned: dict[tuple[str, torch.dtype], list[tuple[str, int]]] = defaultdict(list)
    seen: dict[Tensor, str] = {}
    # Autocast would round these to bf16 in every micro-batch. The rest it uses in fp32.
    in_bf16 = networks_linears(root) if layout.has_bf16_linears else set()
    for path, layer in root.named_modules():
        is_linear = isinstance(layer, nn.Linear)
        dtype = torch.bfloat16 if layer in in_bf16 else torch.float32
        for name, parameter in layer.named_parameters(path, recurse=False):
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
                continue
            if seen.setdefault(parameter, name) != name:
                raise UserError(
                    f"{name} is tied to {seen[parameter]}, and two layers can't share a parameter. "
                    "Keep it in one, and use it from there."
                )
            owner = unit_of.get(layer, "") if is_linear or parameter.ndim > 1 else ""
            owned[owner, dtype].append((name, parameter.numel()))

    bucket = 0 if layout.stage == 3 else layout.bucket
    flats: list[tuple[list[str], torch.dtype, list[tuple[str, int]]]] = []
    for (owner, dtype), members in sorted(owned.items(), key=lambda item: bool(item[0][0])):
        last = next((f for f in flats[::-1] if f[1] == dtype and f[0] != [""]), None)
        if owner and last and sum(size for _, size in last[2] + members) <= bucket:
            last[0].append(owner)
            last[2].extend(members)
        else:
            flats.append(([owner], dtype, members))
    for owners, dtype, members in flats:
        yield owners, dtype, [name for name, _ in members]


def _frozen_contents(
    units: dict[str, Unit], layout: Layout
) -> Iterator[tuple[list[str], torch.dtype, list[str]]]:
    """Yield the same for the frozen kernels of each unit that trains, once they have their type."""
    for owner, unit in units.items() if layout.stage == 3 else ():
        kernels = [(name, p) for name, p in unit.named_parameters(owner) if p.ndim > 1]
        by_type = defaultdict[torch.dtype, list[str]](list)
        for name, kernel in (named for named in kernels if not named[1].requires_grad):
            by_type[torch.bfloat16 if layout.precision == "bf16" else kernel.dtype].append(name)
        if any(kernel.requires_grad for _, kernel in kernels):
            yield from (([owner], dtype, names) for dtype, names in by_type.items())


def _from_root(
    flats: list[Flat], root_flats: list[Flat], forward: Callable[..., Any], *inputs: Any
) -> Any:
    """Run the root's forward pass, in which each flat is bound anew."""
    for flat in flats:
        flat.is_bound, flat.trains = False, torch.is_grad_enabled()
    flats[0].is_in_forward = True
    try:
        return _with_weights(root_flats, forward, *inputs)
    finally:
        flats[0].is_in_forward = False


def _with_weights(flats: list[Flat], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Bind the flats that this pass has not bound yet, and run `forward`."""
    for flat in flats:
        if not flat.is_bound:
            with torch.set_grad_enabled(flat.trains):  # The first use may be under no_grad.
                flat.bind()
    return forward(*args, **kwargs)


def _with_fetched_weights(
    flats: list[Flat], forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Run a block in stage 3. Others reuse its buffer, so its backward pass fetches it again."""
    awaits_backward = False

    def before_backward(_: object = None) -> None:
        nonlocal awaits_backward
        if awaits_backward:
            for flat, views in zip(flats, weights, strict=True):
                flat.await_whole(backward=True)
                flat.assign(views)  # Eager recomputation runs the layers again.
        awaits_backward = False

    def unpack(saved: Tensor) -> Tensor:
        before_backward()  # A loss may reach into the block, and not use its output.
        return saved

    def unbind(*_: object) -> None:
        for flat in flats:
            flat.unbind()

    weights = [flat.bind() for flat in flats]
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack):
        output = forward(*args, **kwargs)
    unbind()
    if awaits_backward := output.requires_grad:
        output.register_hook(before_backward)
        weights[0][0].grad_fn.register_hook(unbind)  # type: ignore[union-attr]
    return output


def _with_moving_weights(
    flats: list[Flat], forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Run a block whose flats DeepSpeed gathers and frees. No view may outlive the pass."""

    def bind(_: object = None) -> None:
        with torch.set_grad_enabled(trains):
            for flat in flats:
                flat.bind()

    def unbind(*_: object) -> None:
        for flat in flats:
            flat.unbind()

    def pack(tensor: Tensor) -> Any:
        address = tensor.data_ptr()
        for flat, start, end in extents:
            if start <= address < end:
                return flat, tensor.shape, tensor.stride(), (address - start) // tensor.itemsize
        return tensor.detach()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        flat, shape, stride, offset = saved
        gathered = flat.parameter.data
        return gathered.as_strided(shape, stride, gathered.storage_offset() + offset)

    trains = torch.is_grad_enabled()
    extents = []
    for flat in flats:
        start = flat.parameter.data_ptr()
        extents.append((flat, start, start + flat.parameter.nbytes))
    bind()
    # A weight keeps its autograd node alive. In torch 2.11 the node's Python object doesn't.
    first = flats[0].members[0]
    weight = getattr(first.layer, first.attribute)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        output = forward(*args, **kwargs)
    unbind()
    if output.requires_grad:  # Eager recomputation runs the layers again.
        output.register_hook(bind)
        weight.grad_fn.register_hook(unbind)
    return output


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
