"""Writes a model as an ONNX graph, and runs that against the model before it is handed over."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale import __version__
from vitscale.config import ModelConfig
from vitscale.config.plugins import find
from vitscale.errors import Failure, UserError, first_line, is_out_of_memory, missing_extra
from vitscale.model import Network
from vitscale.model.heads import box_ops  # noqa: F401 (it registers the operator nms_indices)
from vitscale.model.heads.detection import DetectionHead, Detections
from vitscale.model.heads.segmentation import SegmentationHead
from vitscale.weights.card import ModelCard
from vitscale.weights.formats import Converted, WeightFormat

log = logging.getLogger(__name__)

FORMAT_VERSION, _OPSET, _FILE = 1, 18, "model.onnx"
_LARGEST_FILE = 2**31 - 2**27  # Protobuf ends at 2 GiB. Larger weights get a file of their own.
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3)
_TOLERANCE = 1e-3  # It is a fraction of the largest output.
_LEAST_MATCHED = 0.9  # Rounding can tip which of two like boxes is suppressed.
_OUTPUTS = {
    "classification": ["logits"],
    "embedding": ["embedding"],
    "segmentation": ["scores"],
    "detection": list(Detections._fields),
    "other": ["output"],
}
_USAGE = """\
import json
import onnxruntime

session = onnxruntime.InferenceSession("FOLDER/model.onnx")
about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
# images: float32 (batch, 3, height, width), prepared as about["preprocessing"] says
outputs = session.run(None, {"images": images})
"""


class Onnx(WeightFormat):
    holds_any_head = True

    def convert(self, model: Network, card: ModelCard) -> Converted:
        if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
            raise missing_extra("An export to ONNX", "onnx", "onnxscript onnxruntime")
        task = _task_of(model)
        served = _Served(model, "embedding" if task == "embedding" else "logits").eval()
        program = _trace(served, task)
        program.model.metadata_props.update(_metadata(card, task))
        remark = f"Its input is images, and it gives {', '.join(_OUTPUTS[task])}."
        return Converted({}, {}, [remark], write_more=partial(_write_and_check, program, served))

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        return True

    def holds_pattern(self, model: ModelConfig) -> bool:
        return True

    def usage(self, card: ModelCard) -> str:
        return _USAGE


class _Served(nn.Module):
    def __init__(self, model: Network, output: str) -> None:
        super().__init__()
        self.model, self.output = model.requires_grad_(False), output

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(images, output=self.output)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _task_of(model: Network) -> str:
    if not model.config.head:
        return "classification" if model.config.classes else "embedding"
    if isinstance(model.head, DetectionHead | SegmentationHead):
        return "detection" if isinstance(model.head, DetectionHead) else "segmentation"
    return "classification" if find("model.head", model.config.head).gives_logits() else "other"


def _metadata(card: ModelCard, task: str) -> dict[str, str]:
    """Return what a server needs besides the graph. Each value is JSON."""
    model = card.model
    about = {
        "format_version": FORMAT_VERSION,
        "vitscale": __version__,
        "task": task,
        "preprocessing": {"size": model.input_size, **card.preprocessing.model_dump()},
        "class_names": card.labels,
        "class_ids": model.plugin_settings.get("class_ids") or list(range(model.classes)),
        "activation": model.activation if task == "classification" else None,
    }
    return {name: json.dumps(value) for name, value in about.items()}


def _trace(served: _Served, task: str) -> Any:
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    log.info("Tracing the model for ONNX.")
    images = _test_images(_TRACED_BATCH, served.model.config)
    try:
        with _quietly():
            program = torch.onnx.export(
                served,
                (images,),
                input_names=["images"],
                output_names=_OUTPUTS[task],
                opset_version=_OPSET,
                dynamic_shapes=({0: torch.export.Dim("batch", min=1)},),
                custom_translation_table={torch.ops.vitscale.nms_indices.default: _nms_indices},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        if is_out_of_memory(cause):
            raise
        raise UserError(f"torch can't express this model in ONNX: {first_line(cause)}") from error
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # Each node has a stack trace, with our paths.
    return program


def _nms_indices(boxes: Any, scores: Any, groups: Any, iou: float, most: int) -> Any:
    """Build `box_ops.nms_indices` from ONNX's operators, for any batch size."""
    from onnxscript import opset18 as op

    def ints(*values: int) -> Any:
        return op.Constant(value_ints=values)

    def number(value: float) -> Any:
        return op.Constant(value_float=value)

    # Boxes of different groups are moved apart, so that they can't suppress each other.
    shifts = op.Mul(op.CastLike(groups, boxes), op.Add(op.ReduceMax(boxes, keepdims=0), number(1)))
    apart = op.Add(boxes, op.Unsqueeze(shifts, ints(2)))
    limits = ints(most), op.Constant(value_floats=[iou])
    chosen = op.NonMaxSuppression(apart, op.Unsqueeze(scores, ints(1)), *limits)
    places = op.Gather(chosen, ints(0, 2), axis=1)  # Each is an image, and a box of it.
    none = op.Expand(number(-torch.inf), op.Shape(scores))
    left = op.ScatterND(none, places, op.GatherND(scores, places))
    padded = op.Pad(left, ints(0, 0, 0, most), number(-torch.inf))
    best, indices = op.TopK(padded, ints(most), axis=1)
    return op.Where(op.Greater(best, number(-torch.inf)), indices, ints(-1))


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings. The check says if the result is right."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _write_and_check(program: Any, served: _Served, folder: Path) -> None:
    import onnxruntime

    is_large = sum(p.nbytes for p in served.parameters()) > _LARGEST_FILE
    program.save(folder / _FILE, external_data=is_large)
    failure = "The ONNX graph fails its check, so nothing is exported."
    for count in _CHECKED_BATCHES:
        images = _test_images(count, served.model.config)
        try:
            if count == _CHECKED_BATCHES[0]:
                session = onnxruntime.InferenceSession(
                    folder / _FILE, None, ["CPUExecutionProvider"]
                )
            found = list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))
        except Exception as error:  # onnxruntime's errors have no common class.
            raise Failure(f"{failure} onnxruntime says: {first_line(error)}") from error
        is_right, verdict = _compare(served, served(images), found)
        if not is_right:
            raise Failure(f"{failure} On a batch of {count}, {verdict}.")
        log.info("onnxruntime agrees with the model on a batch of %d: %s.", count, verdict)


def _compare(served: _Served, expected: Any, found: list[Tensor]) -> tuple[bool, str]:
    if [each.shape for each in expected] != [each.shape for each in found]:
        return False, f"its first output has the shape {tuple(found[0].shape)}"
    if isinstance(served.model.head, DetectionHead):
        pair = Detections(*expected), Detections(*found)
        is_matched = torch.cat([_has_match(*pair), _has_match(*pair[::-1])])
        verdict = f"{is_matched.sum():,} of the {len(is_matched):,} boxes of both have a match"
        return bool(is_matched.sum() >= _LEAST_MATCHED * len(is_matched)), verdict
    errors = (
        (ours - theirs).abs().max() / ours.abs().max().clamp(min=1e-6)
        for ours, theirs in zip(expected, found, strict=True)
    )
    error = torch.stack(list(errors)).max().item()
    return error <= _TOLERANCE, f"the outputs differ by {error:.0e} of their size"


def _has_match(these: Detections, those: Detections) -> Tensor:
    """Return for each box of `these` whether `those` has it too, in any slot of its image."""
    distances = torch.cdist(these.boxes, those.boxes, p=torch.inf)
    is_same = (distances < 0.5) & (these.classes[:, :, None] == those.classes[:, None])
    is_same &= (these.scores[:, :, None] - those.scores[:, None]).abs() < _TOLERANCE
    return is_same.any(dim=2)[these.scores != 0]


def _test_images(count: int, model: ModelConfig) -> Tensor:
    """Return normalised images with blobs of several sizes, since noise would look all alike."""
    generator = torch.Generator().manual_seed(count)
    layers = (torch.randn(count, 3, side, side, generator=generator) for side in (2, 6, 18, 54))
    return (
        torch.stack([F.interpolate(x, model.input_size, mode="bicubic") for x in layers]).sum(0) / 2
    )
