"""What a training step computes and saves, from the real modules on fake tensors.

One pass is traced, on a prime number of samples. A tensor whose size that prime divides grows
with the batch, and any other doesn't, so one trace serves every micro-batch. Equal blocks are
traced once for each level of recomputation.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from vitscale.config import Config, ModelConfig
from vitscale.config.model import Recompute
from vitscale.config.plugins import objective_class, where_raised
from vitscale.data.sample import Batch
from vitscale.errors import Failure
from vitscale.model import Block, RandomKey, new_network
from vitscale.model.drop_path import Kept
from vitscale.model.network import Unit, networks_linears
from vitscale.objectives import Objective, Scores, create_objective
from vitscale.objectives.base import Ranks
from vitscale.objectives.markers import averaged_modules
from vitscale.objectives.spec import spec_of

log = logging.getLogger(__name__)

# Primes that no layer's size is a multiple of: the samples, and those that drop path keeps.
_SAMPLES, _FEW_KEPT, _MOST_KEPT = 1009, 251, 761
_KEY = RandomKey(0, 0, 0)
_DIFFERENCES: dict[Any, "Bytes"] = {}  # Each takes seconds to trace, and serves every ZeRO stage.


class Numerics(NamedTuple):
    """The parts of a layout that decide the tensors' types."""

    precision: Literal["fp32", "bf16 autocast", "bf16"] = "fp32"
    has_bf16_linears: bool = False
    on_gpu: bool = False


class Bytes(NamedTuple):
    fixed: float = 0  # such as copies of weights
    per_sample: float = 0
    per_kept: float = 0  # for each sample that drop path keeps

    def at(self, samples: float, kept: float = 0) -> float:
        return self.fixed + self.per_sample * samples + self.per_kept * kept


class Stream(NamedTuple):
    """A unit's input or output, which its neighbours may save too."""

    storage: int
    per_sample: float  # in bytes


class UnitTrace(NamedTuple):
    saved: Bytes  # apart from the input and the output
    saves_input: bool
    saves_output: bool
    flops: float  # for each sample that it computes, forward and backward
    output: Tensor
    attended: float  # the numbers in its attention kernels' q, k, v and output, for each sample


@dataclass(frozen=True)
class Call:
    """One call of a residual unit."""

    unit: Unit
    block: int | None  # its number, if it is one of the blocks of the model's towers
    passes: float  # its batch over the step's, as when two views go through it at once
    keep: float  # the fraction of samples that drop path keeps
    trains: bool
    shapes: tuple[torch.Size, torch.Size]  # of one sample's input and output
    streams: tuple[Stream, Stream]
    trained: int  # its parameters that have a gradient
    kernels: int  # the weights of its matmuls
    hidden: int  # the widest input of its Linear layers
    rotates: bool  # whether RoPE rotates its queries and keys
    trace_at: Callable[[Recompute], UnitTrace]
    compiled_less_eager: Callable[[], Bytes]

    def level(self, model: ModelConfig) -> Recompute:
        """Return this call's level of recomputation.

        The trace is made with "full", so a unit that has that level follows the run's setting.
        """
        if self.block is not None:
            return model.recompute_level(self.block)
        if self.unit.recompute != "full":
            return self.unit.recompute
        return "none" if model.recompute == "auto" else model.recompute


@dataclass
class Trace:
    """An objective's parameter counts, and what one pass through it computes and saves."""

    parameters: int
    trained: int
    linear: int  # the parameters that autocast lets be held in bf16
    averaged: int
    frozen: int  # those that checkpoints hold, though nothing changes them
    state_bytes: int
    trained_shapes: dict[str, tuple[int, ...]]
    pixels: int = 0  # of all views of a sample
    calls: list[Call] = field(default_factory=list)
    # Outside the units:
    saved: Bytes = field(default_factory=Bytes)
    saved_streams: set[Stream] = field(default_factory=set)
    outer_flops: float = 0
    largest: float = 0  # the bytes of the largest tensor that is made, for each sample

    @property
    def flops(self) -> float:
        """Return the mean FLOPs of the matmuls for one image, with no recomputation."""
        in_units = (c.passes * c.keep * c.trace_at("none").flops for c in self.calls)
        return self.outer_flops + sum(in_units)


def trace_of(config: Config, numerics: Numerics | None = None) -> Trace:
    """Trace a run's objective. Runs that differ only in their layout share a cached trace."""
    model = {"recompute": "full", "recompute_blocks": None, "num_classes": config.model.classes}
    spec = spec_of(config)
    if spec.classes:
        model["num_classes"] = spec.classes.num_classes
    elif not spec.data_has_classes:
        model["num_classes"] = spec.settings.get("model.num_classes", 0)
    model["pixel_head"] = spec.settings.get("model.pixel_head", config.model.pixel_head)
    alike = config.with_model(**model).with_train(cuda_graphs=False)
    if objective_class(config).overrides("prepare"):  # It needs the whole batch.
        alike = alike.with_train(batch_size=_SAMPLES)
    alike = alike.model_copy(update={"ds_config": "", "output": None})
    return _trace(alike, objective_class(config), numerics or Numerics())


def run_flops(config: Config) -> float:
    return trace_of(config).flops


@lru_cache(maxsize=32)
def _trace(config: Config, _objective: type, numerics: Numerics) -> Trace:
    with torch.random.fork_rng([]), torch.enable_grad():
        try:
            return _Tracer(config, numerics, create_objective).run()
        except Failure:
            raise
        except Exception as error:  # The objective's code may be a user's.
            log.warning(
                "The objective %s can't be traced without data, so memory and FLOPs are predicted "
                "for the model alone. %s",
                *(config.objective.name, where_raised(error).partition("\n")[0]),
            )
            return _Tracer(config, numerics, lambda c: _ModelAlone(new_network(c.model), c)).run()


class _ModelAlone(Objective):
    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        if self.model.config.head:
            self.model(images, key)  # What it saves and computes is counted all the same.
            return Scores(images.new_zeros(len(images)))
        tokens = [self.model(view, key, output="tokens") for view in batch.views]
        return Scores(
            torch.stack([view_tokens.mean(dim=(1, 2)) for view_tokens in tokens]).sum(dim=0)
        )


class _Tracer:
    def __init__(
        self, config: Config, numerics: Numerics, create: Callable[[Config], Objective]
    ) -> None:
        self._config = config
        self._numerics = numerics
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        with torch.device("meta"), _NoInitialisation():
            self._objective = objective = create(config)
        self._trace = _count(objective)
        self._make_fake()
        self._weights = {_storage(p) for p in (*objective.parameters(), *objective.buffers())}
        self._units: dict[Any, UnitTrace] = {}
        self._streams: list[Tensor] = []  # Keeping them alive means that no address is used twice.
        self._outer = _Counter()

    def run(self) -> Trace:
        trace, spec = self._trace, spec_of(self._config)
        sizes = [view.size for view in spec.views]
        examples = {name: kind.example(sizes[0]) for name, kind in spec.fields.items()}
        fields = {n: spec.fields[n].collate([v]) for n, v in examples.items() if v is not None}
        towers = self._objective.model, self._objective.model.text
        numbers = {b: n for tower in towers for n, b in enumerate(getattr(tower, "blocks", ()))}
        for unit in (module for module in self._objective.modules() if isinstance(module, Unit)):
            stand_in = partial(self._stand_in, unit, numbers.get(unit))
            vars(unit).update(forward=stand_in, engine_hooks=1)
        with self._faking(), self._outer.counting():
            views = [torch.empty(_SAMPLES, *size, 3).permute(0, 3, 1, 2) for size in sizes]
            labels = torch.empty(_SAMPLES, dtype=torch.int64)
            fields = tree_map_only(
                Tensor, lambda row: torch.empty(_SAMPLES, *row.shape[1:], dtype=row.dtype), fields
            )
            batch, objective = Batch(views, labels, _SAMPLES, fields), self._objective
            if objective.prepares_at(_SAMPLES):
                with torch.no_grad():
                    (prepared,) = objective([(batch, _KEY)], Ranks())
                batch = replace(batch, prepared=prepared)
            objective(batch, _KEY)
        streams = {stream.storage: stream for call in trace.calls for stream in call.streams}
        trace.saved_streams = {streams[s] for s in self._outer.saved.keys() & streams}
        trace.saved = self._outer.bytes_without(self._weights | streams.keys())
        trace.outer_flops = self._outer.flops / _SAMPLES
        trace.largest = self._outer.largest / _SAMPLES
        trace.pixels = sum(height * width for height, width in sizes)
        return trace

    def _stand_in(self, unit: Unit, block: int | None, x: Tensor, **options: Any) -> Tensor:
        """Record a unit's call, and return an output of the right shape, with nothing saved."""
        is_block, learns = isinstance(unit, Block), any(p.requires_grad for p in unit.parameters())
        drops = any(isinstance(option, Kept) for option in options.values())
        keep = 1 - unit.drop_path if isinstance(unit, Block) and drops else 1.0
        trains = torch.is_grad_enabled() and (learns or x.requires_grad)
        plain = {name: value for name, value in options.items() if not isinstance(value, Kept)}
        if (rope := plain.get("rope")) is not None:
            plain["rope"] = (_SAMPLES,) * (rope.ndim - 2) + rope.shape[-2:]
        if (attn_mask := plain.get("attn_mask")) is not None:
            plain["attn_mask"] = _SAMPLES, *attn_mask.shape[1:]
        kept = 0
        if drops:
            kept = _MOST_KEPT if keep >= 0.5 else _FEW_KEPT
        shapes = tuple(p.shape for p in unit.parameters())
        kind = type(unit), learns, shapes, _pattern_of(unit) if is_block else repr(unit)
        inputs = _Inputs(
            x.shape[1:], x.dtype, x.requires_grad, trains, kept, tuple(plain.items()), kind
        )
        with self._outer.paused():
            like = self._unit_at(unit, inputs, "none").output
        output = torch.empty(
            len(x), *like.shape[1:], dtype=like.dtype, requires_grad=trains
        ).clone()
        self._streams += [x, output]
        first, second = (
            Stream(_storage(t), t.untyped_storage().nbytes() / _SAMPLES) for t in (x, output)
        )
        self._trace.calls.append(
            Call(
                unit=unit,
                block=block,
                passes=len(x) / _SAMPLES,
                keep=keep,
                trains=trains,
                shapes=(x.shape[1:], like.shape[1:]),
                streams=(first, second),
                trained=sum(p.numel() for p in unit.parameters() if p.requires_grad),
                kernels=sum(shape.numel() for shape in shapes if len(shape) > 1),
                hidden=max((shape[1] for shape in shapes if len(shape) == 2), default=0),
                rotates=rope is not None,
                trace_at=partial(self._unit_at, unit, inputs),
                compiled_less_eager=partial(self._compiled_less_eager, unit, inputs),
            )
        )
        return output

    def _unit_at(self, unit: Unit, inputs: "_Inputs", level: Recompute) -> UnitTrace:
        if (inputs, level) not in self._units:
            self._units[inputs, level] = self._trace_unit(unit, inputs, level, type(unit).forward)
        return self._units[inputs, level]

    def _trace_unit(
        self, unit: Unit, inputs: "_Inputs", level: Recompute, forward: Callable[..., Tensor]
    ) -> UnitTrace:
        counter, own_level, unit.recompute = _Counter(), unit.recompute, level
        with self._faking(), torch.set_grad_enabled(inputs.trains):
            x, options = inputs.make()
            with counter.counting():
                output = forward(unit, x, **options)
        unit.recompute = own_level
        ends = _storage(x), _storage(output)
        saved = counter.bytes_without(self._weights | set(ends))
        flops, attended = (n / (inputs.kept or _SAMPLES) for n in (counter.flops, counter.attended))
        saves_input, saves_output = (end in counter.saved for end in ends)
        return UnitTrace(saved, saves_input, saves_output, flops, output, attended)

    def _compiled_less_eager(self, unit: Unit, inputs: "_Inputs") -> Bytes:
        """Return how many more bytes a block saves when it is compiled, which may be negative."""
        model, (precision, _, on_gpu) = self._config.model, self._numerics
        key = inputs, precision, on_gpu, model.dropout, model.attention, model.gelu
        if key not in _DIFFERENCES:
            eager = self._unit_at(unit, inputs, "none")
            compiled = self._trace_unit(unit, inputs, "none", _partitioned)
            stream = inputs.shape.numel() * inputs.dtype.itemsize
            _DIFFERENCES[key] = Bytes(
                per_sample=compiled.saved.per_sample
                - eager.saved.per_sample
                + stream * (compiled.saves_input - eager.saves_input),
                per_kept=compiled.saved.per_kept - eager.saved.per_kept,
            )
        return _DIFFERENCES[key]

    def _make_fake(self) -> None:
        numerics, linears = self._numerics, networks_linears(self._objective)
        with self._fake:
            for layer in self._objective.modules():
                is_low = numerics.has_bf16_linears and layer in linears
                dtype = torch.bfloat16 if is_low or numerics.precision == "bf16" else torch.float32
                for name, p in layer.named_parameters(recurse=False):
                    fake = torch.empty(p.shape, dtype=dtype, requires_grad=p.requires_grad)
                    layer._parameters[name] = fake  # type: ignore[assignment]
                for name, buffer in layer.named_buffers(recurse=False):
                    layer._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype)

    @contextmanager
    def _faking(self) -> Iterator[None]:
        autocasts = self._numerics.precision == "bf16 autocast"
        with ExitStack() as stack:
            stack.enter_context(self._fake)
            stack.enter_context(torch.autocast("cpu", enabled=autocasts))
            torch.clear_autocast_cache()
            if self._numerics.on_gpu:
                stack.enter_context(_LikeCuda(autocasts, self._config.model.attention != "math"))
            yield


class _Inputs(NamedTuple):
    """A description of a unit's inputs. Calls with equal descriptions cost the same."""

    shape: torch.Size
    dtype: torch.dtype
    needs_gradient: bool
    trains: bool
    kept: int  # 0 without drop path
    options: tuple[tuple[str, Any], ...]
    kind: Any

    def make(self) -> tuple[Tensor, dict[str, Any]]:
        x = torch.empty(_SAMPLES, *self.shape, dtype=self.dtype, requires_grad=self.needs_gradient)
        options = dict(self.options)
        if options.get("rope"):  # Only the table's shape was stored.
            options["rope"] = torch.empty(options["rope"])
        if options.get("attn_mask"):
            options["attn_mask"] = torch.empty(options["attn_mask"], dtype=torch.bool)
        for name in ("attn_kept", "mlp_kept") if self.kept else ():
            rows, slots = (torch.empty(n, dtype=torch.int64) for n in (self.kept, _SAMPLES))
            options[name] = Kept(rows, torch.empty(self.kept), slots)
        return x, options


def _count(objective: Objective) -> Trace:
    def total(*modules: nn.Module) -> int:
        return sum(p.numel() for module in modules for p in module.parameters())

    averaged = list(averaged_modules(objective))
    averaged_layers = {layer for module in averaged for layer in module.modules()}
    linears = networks_linears(objective) - averaged_layers
    saved = objective.saved_parameters().values()
    return Trace(
        parameters=total(objective) - total(*averaged),
        trained=sum(p.numel() for p in objective.parameters() if p.requires_grad),
        linear=total(*linears),
        averaged=total(*averaged),
        frozen=sum(p.numel() for p in saved if not p.requires_grad) - total(*averaged),
        state_bytes=sum(buffer.nbytes for buffer in objective.buffers()),
        trained_shapes={n: p.shape for n, p in objective.named_parameters() if p.requires_grad},
    )


def _pattern_of(block: Unit) -> object:
    return getattr(block.attn, "pattern", None)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Counter(TorchDispatchMode):
    """Counts the matmuls' FLOPs, with those of their gradients, and what autograd saves."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.attended = 0
        self.largest = 0
        self.saved: dict[int, Tensor] = {}
        self._is_paused = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        def note(tensor: Tensor) -> None:
            self.saved[_storage(tensor)] = tensor

        with self, torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        yield
        self._is_paused = False

    def bytes_without(self, storages: set[int]) -> Bytes:
        """Sum the saved tensors outside `storages`. A size's prime factor says how it grows."""
        fixed = per_sample = per_kept = 0.0
        for storage in self.saved.keys() - storages:
            size = self.saved[storage].untyped_storage().nbytes()
            if size % _SAMPLES == 0:
                per_sample += size / _SAMPLES
            elif size % _FEW_KEPT == 0:
                per_kept += size / _FEW_KEPT
            elif size % _MOST_KEPT == 0:
                per_kept += size / _MOST_KEPT
            else:
                fixed += size
        return Bytes(fixed, per_sample, per_kept)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = op(*args, **(kwargs or {})), op.overloadpacket
        if self._is_paused or "backward" in name.__name__:  # Gradients are counted below.
            return output
        if isinstance(output, Tensor) and not op.is_view:
            self.largest = max(self.largest, output.nbytes)
        if "scaled_dot_product" in name.__name__:
            forward, operands = sdpa_flop_count(*(t.shape for t in args[:3])), args[:2]
            self.attended += 2 * (args[0].numel() + args[1].numel())
        elif name in flop_registry:
            forward = flop_registry[name](*args, **(kwargs or {}), out_val=output)
            operands = args[1:3] if "add" in name.__name__ else args[:2]
        else:
            return output
        gradients = torch.is_grad_enabled() * sum(operand.requires_grad for operand in operands)
        self.flops += forward * (1 + gradients)
        return output


class _NoInitialisation(TorchFunctionMode):
    """Skips random initialisation, which on the meta device would take most of the time."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


class _LikeCuda(TorchFunctionMode):
    """Makes torch save what it would on a GPU, though the fake tensors are on the CPU."""

    def __init__(self, autocasts: bool, is_fused: bool) -> None:
        super().__init__()
        self._autocasts = autocasts
        self._is_fused = is_fused

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (F.layer_norm, F.group_norm) and self._autocasts:
            args = args[0].float(), *args[1:]
        elif function is F.dropout and kwargs["training"] and kwargs["p"]:
            # A plug-in's nn.Dropout gets here. On a GPU it saves a mask of bytes.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        elif function is F.scaled_dot_product_attention and self._is_fused:
            # A trained bias would take the math kernel. The efficient one saves no attention map.
            args = (
                *args[:3],
                *(None if bias is None else bias.detach() for bias in args[3:4]),
                *args[4:],
            )
        return function(*args, **kwargs)


def _partitioned(unit: Unit, x: Tensor, **options: Any) -> Tensor:
    """Run a unit through the compiler's first half, which decides what is saved."""
    from torch._decomp import get_decompositions
    from torch._functorch.aot_autograd import aot_function, make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    tensors = {name: value for name, value in options.items() if isinstance(value, Kept | Tensor)}

    def run(weights: dict[str, Tensor], x: Tensor, tensors: dict[str, Any]) -> Tensor:
        with torch.nn.utils.stateless._reparametrize_module(unit, weights):
            return type(unit).forward(unit, x, **options | tensors)

    def as_it_is(graph: Any, _: object) -> Any:
        return make_boxed_func(graph)

    names = "native_layer_norm", "gelu", "silu", "native_dropout", "_softmax", "index_select"
    ops = [getattr(torch.ops.aten, name) for name in (*names, "native_layer_norm_backward")]
    partitioned = cast(Any, aot_function)(
        run, as_it_is, as_it_is, min_cut_rematerialization_partition, get_decompositions(ops)
    )
    return partitioned(dict(unit.named_parameters()), x, tensors)
