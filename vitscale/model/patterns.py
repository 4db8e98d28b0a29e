"""Attention patterns: which patches a patch sees, and how fused attention computes only those.

Windows, strides, rows and columns split the grid into groups, and each group attends within
itself. So the groups go to the kernel side by side, like heads, and need no mask. Neighbourhoods
overlap, so each tile of queries gets the keys around it, and a small mask.

The tokens in front of the patches, such as the class token and the registers, have no place on the
grid. They see every token, and every token sees them.
"""

from collections.abc import Callable
from operator import index
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config.model import ModelConfig, Size

# It maps q, k and v (batch, heads, tokens, head width) to (batch, queries, width), and takes the
# keywords `mask`, `scale` and `is_causal`.
Kernel = Callable[..., Tensor]
Pair = tuple[Tensor, Tensor]

_LEAST_TILE = 8  # A tile then has 64 queries, as many as the kernels take at a time.
_ALIGNMENT = 8  # The fused kernels and the matmuls need widths that this divides.


class Pattern(NamedTuple):
    """The rule of one block's attention."""

    kind: str = "global"  # or window, strided, neighbourhood, rows or columns
    size: int = 0  # the side of a window or a neighbourhood, or the stride
    pads: bool = False  # Windows at the edges are filled up with tokens of zeros, as in ViTDet.
    causal: bool = False  # A patch sees no patch that comes after it, row by row.

    @classmethod
    def of(cls, config: ModelConfig, block: int) -> Self:
        kind = config.pattern_of(block)
        size = config.window if kind in ("window", "strided", "neighbourhood") else 0
        return cls(kind, size, config.pad_windows and kind == "window", config.causal)

    def reach(self, grid: Size) -> Size:
        """Return the rows and columns that decomposed positions must cover."""
        return (self.size, self.size) if self.kind == "window" else grid

    def allowed(self, grid: Size, device: torch.device) -> Tensor:
        """Return the rule as a dense mask (patches, patches), True where a query sees a key."""
        axes = []
        for axis, side in enumerate(grid):
            places = torch.arange(side, device=device)
            axes.append(self._sees(axis, side, places[:, None], places))
        mask = (axes[0][:, None, :, None] & axes[1][None, :, None, :]).flatten(2).flatten(0, 1)
        return mask.tril() if self.causal else mask

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        grid: Size,
        kernel: Kernel,
        tables: Pair | None = None,
        padding: Pair | None = None,
    ) -> Tensor:
        """Return the patches' outputs (batch, patches, width).

        `q` (batch, heads, patches, head width) is the patches'. `k` and `v` may have other tokens
        in front. `tables` are the decomposed positions of rows and columns. `padding` is the key
        and the value (1, heads, 1, head width) of a token of zeros.
        """
        # `index` has each grid compiled anew. Compiling these cuts for all grids takes minutes.
        grid = index(grid[0]), index(grid[1])
        sizes = [index(k.shape[2] - q.shape[2]), index(q.shape[2])]
        (front_k, k), (front_v, v) = k.split(sizes, dim=2), v.split(sizes, dim=2)
        groups = _Groups(kernel, front_k, front_v, self.causal)
        q, k, v = (x.view(*x.shape[:2], *grid, x.shape[3]) for x in (q, k, v))
        if self.kind == "neighbourhood":
            return self._attend_in_tiles(q, k, v, groups).flatten(1, 2).flatten(2)

        if tables is not None:
            rows, columns = self.reach(grid)
            tables = resize_table(tables[0], rows), resize_table(tables[1], columns)
        if padding is not None:
            q = _padded(q, self.size, None)
            k, v = _padded(k, self.size, padding[0]), _padded(v, self.size, padding[1])
        # Where the size doesn't divide a side, its groups have two lengths. So there are up to four
        # shapes of groups, and each gets a call.
        down, across = self._cut(0, q.shape[2]), self._cut(1, q.shape[3])
        bands = []
        for band in zip(down.split(q, 2), down.split(k, 2), down.split(v, 2)):  # noqa: B905
            parts = zip(*[across.split(x, 4) for x in band])  # noqa: B905
            outputs = [groups.attend(a, b, c, tables) for a, b, c in parts]
            bands.append(across.join(outputs, 3))
        return down.join(bands, 1)[:, : grid[0], : grid[1]].flatten(1, 2).flatten(2)

    def _sees(self, axis: int, side: int, query: Tensor, key: Tensor) -> Tensor:
        """Apply the rule to places along one axis. A query sees a key if it does on both axes."""
        if self.kind == "neighbourhood":  # At an edge it moves inwards, and keeps its size.
            first = (query - self.size // 2).clamp(0, max(0, side - self.size))
            return (key >= first) & (key < (first + self.size).clamp(max=side))
        _, size, is_strided = self._cut(axis, side)
        return query % size == key % size if is_strided else query // size == key // size

    def _cut(self, axis: int, side: int) -> "_Cut":
        if self.kind in ("window", "strided"):
            return _Cut(side, min(side, self.size), self.kind == "strided")
        return _Cut(side, 1 if self.kind == ("rows", "columns")[axis] else side, False)

    def _attend_in_tiles(self, q: Tensor, k: Tensor, v: Tensor, groups: "_Groups") -> Tensor:
        """Compute neighbourhoods on the grid, and return (batch, rows, columns, heads, width)."""
        rows, columns = map(int, q.shape[2:4])
        down, across = _Tiles.of(rows, self.size), _Tiles.of(columns, self.size)
        # Each is laid out as (tiles down, tiles across, a query's row and column, a key's).
        query_row, key_row = (x[:, None, :, None, :, None] for x in down.places(q.device))
        query_column, key_column = (x[None, :, None, :, None, :] for x in across.places(q.device))
        mask = self._sees(0, rows, query_row, key_row)
        mask = mask & self._sees(1, columns, query_column, key_column)
        if self.causal:
            mask = mask & (key_row * columns + key_column <= query_row * columns + query_column)
        q = across.queries(down.queries(q, 2), 4)
        k, v = (across.keys(down.keys(x, 2), 4) for x in (k, v))
        tiles = groups.attend(q, k, v, mask=mask.flatten(4).flatten(2, 3).flatten(0, 1))
        return down.join(across.join(tiles, 3), 1)


class KeyCache:
    """The keys and values so far, for a causal block that is given a few tokens at a time."""

    def __init__(self, allowed: Tensor) -> None:
        """`allowed` is the block's rule, from `Pattern.allowed`."""
        self._allowed = allowed
        self._held: list[Tensor] = []
        self._length = 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add the next tokens. Return all keys, all values, and the new queries' mask."""
        start, end = self._length, self._length + k.shape[2]
        shape = *k.shape[:2], len(self._allowed), k.shape[3]
        self._held, self._length = self._held or [k.new_empty(shape), v.new_empty(shape)], end
        keys, values = self._held
        keys[:, :, start:end], values[:, :, start:end] = k, v
        return keys[:, :, :end], values[:, :, :end], self._allowed[None, None, start:end, :end]


class _Groups(NamedTuple):
    """Attention within groups of patches, which all see the tokens in front too."""

    kernel: Kernel
    front_k: Tensor  # (batch, heads, tokens in front, head width)
    front_v: Tensor
    causal: bool

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tables: Pair | None = None,
        mask: Tensor | None = None,  # (groups, queries, keys)
    ) -> Tensor:
        """Take (batch, heads, groups down, rows, groups across, columns, head width).

        Return (batch, groups down, rows, groups across, columns, heads, head width).
        """
        heads, down, rows, across, columns, width = map(int, q.shape[1:])
        # The heads join the batch, and the groups take their place: a GPU's kernels allow at most
        # 65,535 of each. So each is (batch x heads, groups, tokens, head width).
        q, k, v = (
            x.transpose(3, 4).reshape(-1, down * across, x.shape[3] * x.shape[5], width)
            for x in (q, k, v)
        )
        if front := self.front_k.shape[2]:
            k, v = (
                torch.cat([first.flatten(0, 1)[:, None].expand(-1, down * across, -1, -1), x], 2)
                for first, x in ((self.front_k, k), (self.front_v, v))
            )
        if tables is not None:
            q, k, v = _with_offsets(q, k, v, tables, (rows, columns))
        if mask is not None:
            mask = F.pad(mask, (front, 0), value=True)[None]
        is_causal = self.causal and mask is None  # A group keeps the order of its patches.
        output = self.kernel(q, k, v, mask=mask, scale=width**-0.5, is_causal=is_causal)
        output = output.view(-1, heads, rows, columns, down, across, v.shape[3])[..., :width]
        return output.permute(0, 4, 2, 5, 3, 1, 6)


class _Cut(NamedTuple):
    """How one axis is cut into groups: into runs of `size`, or by the remainder modulo `size`."""

    side: int
    size: int
    is_strided: bool

    def split(self, x: Tensor, dim: int) -> list[Tensor]:
        """Turn `dim` into (groups, length). Return one tensor for each length that groups have."""
        runs, rest = self.side // self.size, self.side % self.size
        whole, *tail = x.split([runs * self.size, rest], dim) if rest else [x]
        parts = [_unflatten(whole, dim, runs), *[part.unsqueeze(dim) for part in tail]]
        if not self.is_strided:
            return parts
        if rest:  # The first remainders have one place more, which is in the tail.
            longer, shorter = parts[0].split([rest, self.size - rest], dim + 1)
            parts = [torch.cat([longer, parts[1]], dim), shorter]
        return [part.transpose(dim, dim + 1) for part in parts]

    def join(self, parts: list[Tensor], dim: int) -> Tensor:
        """Undo `split`."""
        if self.is_strided:
            parts = [part.transpose(dim, dim + 1) for part in parts]
            if len(parts) == 2:
                longer, tail = parts[0].split([self.side // self.size, 1], dim)
                parts = [torch.cat([longer, parts[1]], dim + 1), tail]
        parts = [part.flatten(dim, dim + 1) for part in parts]
        return torch.cat(parts, dim) if len(parts) == 2 else parts[0]


class _Tiles(NamedTuple):
    """How one axis is cut into tiles of queries, whose keys reach `halo` further on each side."""

    side: int
    number: int
    length: int
    halo: int

    @classmethod
    def of(cls, side: int, size: int) -> Self:
        """Choose tiles that are no shorter than a neighbourhood.

        With the padding shared between both ends, an outer tile is then at least half real. So its
        halo holds the neighbourhoods that have moved inwards too.
        """
        length = -(-side // max(1, side // max(size, _LEAST_TILE)))
        return cls(side, -(-side // length), length, size // 2 if length < side else 0)

    @property
    def before(self) -> int:
        return (self.number * self.length - self.side) // 2

    def places(self, device: torch.device) -> Pair:
        """Return the queries' places (tiles, length, 1), and the keys' (tiles, 1, with halos)."""
        starts = torch.arange(self.number, device=device)[:, None] * self.length - self.before
        queries = starts + torch.arange(self.length, device=device)
        keys = starts + torch.arange(-self.halo, self.length + self.halo, device=device)
        # A query of the padding stands in for the nearest real one, so that it has keys to see.
        return queries.clamp(0, self.side - 1)[:, :, None], keys[:, None]

    def queries(self, x: Tensor, dim: int) -> Tensor:
        """Turn `dim` into (tiles, length)."""
        return _unflatten(_pad(x, dim, self.before, self.number * self.length), dim, self.number)

    def keys(self, x: Tensor, dim: int) -> Tensor:
        """Turn `dim` into (tiles, length with both halos)."""
        if not self.halo:
            return self.queries(x, dim)
        # `unfold` would do this, but compiled, its gradient takes atomic adds.
        padded = _pad(x, dim, self.before + self.halo, (self.number + 1) * self.length)
        runs = _unflatten(padded, dim, self.number + 1)
        overlaps = runs.narrow(dim, 1, self.number).narrow(dim + 1, 0, 2 * self.halo)
        return torch.cat([runs.narrow(dim, 0, self.number), overlaps], dim + 1)

    def join(self, x: Tensor, dim: int) -> Tensor:
        """Undo `queries`."""
        return x.flatten(dim, dim + 1).narrow(dim, self.before, self.side)


def _unflatten(x: Tensor, dim: int, parts: int) -> Tensor:
    # Tensor.unflatten would fix the batch's size in a traced ONNX graph.
    return x.reshape(*x.shape[:dim], parts, x.shape[dim] // parts, *x.shape[dim + 1 :])


def _pad(x: Tensor, dim: int, before: int, total: int) -> Tensor:
    """Pad `dim` with zeros to a length of `total`."""
    ends = before, total - before - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + ends) if total > x.shape[dim] else x


def _padded(x: Tensor, window: int, token: Tensor | None) -> Tensor:
    """Extend (batch, heads, rows, columns, head width) to whole windows, with `token` or zeros."""
    rows, columns = map(int, x.shape[2:4])
    ends = 0, -columns % window, 0, -rows % window
    if not any(ends):
        return x
    padded = F.pad(x, (0, 0, *ends))
    if token is None:
        return padded
    is_real = F.pad(x.new_ones(rows, columns, dtype=torch.bool), ends)
    return padded.where(is_real[:, :, None], token[:, :, None].to(x.dtype))


# Decomposed relative positions (Li et al., arXiv 2112.01526). A logit gains the unscaled query
# times an embedding of the rows' offset, and the same for the columns' offset.


def resize_table(table: Tensor, side: int) -> Tensor:
    """Resize a table (offsets, head width) linearly, to the offsets within `side` places."""
    if table.shape[0] == 2 * side - 1:
        return table
    # Use a matmul, since on a GPU the gradient of interpolate is not deterministic.
    identity = torch.eye(table.shape[0], dtype=torch.float32, device=table.device)
    return F.interpolate(identity[None], 2 * side - 1, mode="linear")[0].T.to(table.dtype) @ table


def offset_bias(q: Tensor, tables: Pair, grid: Size, reach: Size) -> Tensor:
    """Return what the patches' logits gain (batch, heads, patches, patches), as a dense tensor."""
    terms = []
    q = q.unflatten(2, grid)
    for table, side, most, axis in zip(tables, grid, reach, "rc", strict=True):
        places = torch.arange(side, device=q.device)
        offsets = (places[:, None] - places).clamp(1 - most, most - 1) + most - 1
        terms.append(torch.einsum(f"bhrcd,{axis}kd->bhrck", q, resize_table(table, most)[offsets]))
    return (terms[0][..., None] + terms[1][..., None, :]).flatten(4).flatten(2, 3)


def widened(width: int, group: Size) -> int:
    """Return the head width that the kernel gets, for groups with decomposed positions."""
    return _aligned(width + group[0] + group[1])


def _with_offsets(
    q: Tensor, k: Tensor, v: Tensor, tables: Pair, group: Size
) -> tuple[Tensor, Tensor, Tensor]:
    """Widen the heads so that q . k includes the positions' terms, and no bias is needed.

    A query gets its term for each of the group's rows and columns, and a key gets its own row and
    column as one-hot vectors. The flash kernel wants the values equally wide.
    """
    (rows, columns), width = group, int(q.shape[3])
    spare = widened(width, group) - width
    # A smaller window at an edge takes the middle of each table.
    used = [t.narrow(0, t.shape[0] // 2 + 1 - n, 2 * n - 1) for t, n in zip(tables, group)]  # noqa: B905
    sizes = [2 * rows - 1, 2 * columns - 1]
    embeddings = _pad(torch.cat(used) * width**0.5, 0, 0, _aligned(sum(sizes)))
    by_offset = _unflatten(F.linear(q, embeddings.to(q.dtype)), 2, rows)
    of_rows, of_columns, _ = by_offset.split([*sizes, embeddings.shape[0] - sum(sizes)], dim=4)
    terms = [_skewed(of_rows.transpose(2, 3)).transpose(2, 3), _skewed(of_columns)]
    q = _pad(torch.cat([q, *[term.flatten(2, 3) for term in terms]], dim=3), 3, 0, width + spare)

    places = torch.arange(rows * columns, device=k.device)[:, None]
    slots = torch.arange(spare, device=k.device)
    row_slot, column_slot = rows - 1 - places // columns, rows + columns - 1 - places % columns
    one_hot = ((slots == row_slot) | (slots == column_slot)).to(k.dtype)
    one_hot = _pad(one_hot, 0, k.shape[2] - rows * columns, k.shape[2])
    return q, torch.cat([k, one_hot.expand(*k.shape[:3], -1)], dim=3), F.pad(v, (0, spare))


def _skewed(x: Tensor) -> Tensor:
    """Map (..., n places, 2n - 1 offsets) to (..., n places, n keys), with the last key first."""
    n = x.shape[-2]
    return F.pad(x.flatten(-2), (0, n)).view(*x.shape[:-2], n, 2 * n)[..., :n]


def _aligned(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT
