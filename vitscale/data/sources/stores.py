"""The stores that a kind of field may name, as `Field.store`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vitscale.data.sources.base import DataSource
from vitscale.data.sources.box_stores import join_boxes
from vitscale.data.sources.caption_stores import find_captions
from vitscale.data.sources.field_stores import FieldStore, JoinedStore
from vitscale.data.sources.finding_boxes import find_boxes
from vitscale.data.sources.finding_masks import find_masks
from vitscale.data.sources.mask_stores import JoinedMasks
from vitscale.data.sources.spec import SetSpec


class StoreKind(NamedTuple):
    find: Callable[[DataSource, SetSpec], FieldStore]
    join: Callable[[DataSource, Sequence[FieldStore]], FieldStore]  # It serves a mixture.


STORES = {
    "masks": StoreKind(find_masks, JoinedMasks),
    "boxes": StoreKind(find_boxes, join_boxes),
    "captions": StoreKind(find_captions, JoinedStore),
}
