"""Rounded weights as torch holds them: plain tensors of integers and scales, which any torch can save and load."""

import functools

import torch
from torch import nn
from torch.nn import functional

from workbench.recipes.rounding import RoundedWeight

_BLOCK_ROWS = 64  # The 4-bit kernels shuffle the codes within blocks of this many rows, or of a part of it.
_CUDA_COLUMNS, _CUDA_INNER_TILES = 1024, 8  # the layout that torchao calls tile_packed_to_4d
_MIDDLE_CODE = 8  # The 4-bit kernels compute (code - 8) * scale + offset.


class PackedWeight(nn.Module):
    """A matrix of [rows, columns]. Layers whose weights are tied share one of these."""

    def __init__(self, rounded: RoundedWeight, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.training, self.weight_format = False, f"int{rounded.bits}"
        self.rows, self.columns = rounded.codes.shape
        self.group = rounded.group
        # It has the type of the unpacked values. Models ask their first parameter for their type and device.
        self.like = nn.Parameter(torch.zeros((), dtype=dtype, device=device), requires_grad=False)

    def values(self) -> torch.Tensor:
        raise NotImplementedError

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """Unpack only these rows. `ids` has one axis."""
        raise NotImplementedError

    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the product of [count, columns] with the transposed matrix."""
        return functional.linear(rows, self.values())


class Int8Weight(PackedWeight):
    def __init__(self, rounded: RoundedWeight, dtype: torch.dtype, device: str) -> None:
        super().__init__(rounded, dtype, device)
        self.codes = nn.Buffer((rounded.codes.to(device) ^ 128).view(torch.int8))  # minus the zero point of 128
        self.scales = nn.Buffer(rounded.scales.flatten().to(device, dtype))

    def values(self) -> torch.Tensor:
        return self.codes.to(self.scales.dtype) * self.scales[:, None]

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return self.codes.index_select(0, ids).to(self.scales.dtype) * self.scales.index_select(0, ids)[:, None]

    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        """Inductor makes one kernel of this form, which reads the integers."""
        return torch.mm(rows, self.codes.t().to(rows.dtype)) * self.scales.to(rows.dtype)


class Int4Weight(PackedWeight):
    """Two codes in a byte, the first in its low half. It is for layers that have no 4-bit kernel."""

    def __init__(self, rounded: RoundedWeight, dtype: torch.dtype, device: str) -> None:
        super().__init__(rounded, dtype, device)
        codes = rounded.codes.to(device)
        self.codes = nn.Buffer(codes[:, ::2] | codes[:, 1::2] << 4)
        self.scales = nn.Buffer(rounded.scales.to(device, torch.bfloat16))
        self.zero_points = nn.Buffer(rounded.zero_points.to(device))

    def values(self) -> torch.Tensor:
        return self._unpack(self.codes, self.scales, self.zero_points)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return self._unpack(*(x.index_select(0, ids) for x in (self.codes, self.scales, self.zero_points)))

    def _unpack(self, pairs: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor) -> torch.Tensor:
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).unflatten(1, (scales.shape[1], self.group))
        return ((codes.float() - zero_points[..., None]) * scales[..., None]).flatten(1).to(self.like.dtype)


class Int4KernelWeight(PackedWeight):
    """The layout of torch's 4-bit product, which computes in bf16 whatever the rest of the model does."""

    def __init__(self, rounded: RoundedWeight, dtype: torch.dtype, device: str) -> None:
        super().__init__(rounded, dtype, device)
        self.on_cpu = device == "cpu"
        self.spare_columns, spare_rows = 0 if self.on_cpu else -self.columns % _CUDA_COLUMNS, -self.rows % _BLOCK_ROWS
        codes = functional.pad(rounded.codes.to(device), (0, self.spare_columns, 0, spare_rows))
        scales, zero_points = rounded.scales.to(device), rounded.zero_points.to(device, torch.float32)
        grids = torch.stack([scales.T, ((_MIDDLE_CODE - zero_points) * scales).T], -1)
        grids = functional.pad(grids, (0, 0, 0, spare_rows, 0, self.spare_columns // self.group))
        self.codes = nn.Buffer(_for_the_kernel(codes))
        self.grids = nn.Buffer(grids.bfloat16().contiguous())  # the scale and offset, as [groups, rows, 2]
        # These two are no buffers, so a file holds them only if the model reads them.
        self._places = _places_in_a_block(codes.shape[1], device)
        self._unpacked: torch.Tensor | None = None

    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        kernel = torch.ops.aten._weight_int4pack_mm_for_cpu if self.on_cpu else torch.ops.aten._weight_int4pack_mm
        given = functional.pad(rows, (0, self.spare_columns)) if self.spare_columns else rows
        return kernel(given.bfloat16().contiguous(), self.codes, self.group, self.grids)[:, : self.rows].to(rows.dtype)

    def values(self) -> torch.Tensor:
        """Some models read a weight on every call only for its type, and unpacking this layout is slow."""
        if torch.compiler.is_compiling():
            return self._unpack_all()
        if self._unpacked is None:
            self._unpacked = self._unpack_all()
        return self._unpacked

    def _unpack_all(self) -> torch.Tensor:
        return self.look_up(torch.arange(self.rows, device=self.codes.device))

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        groups, in_a_word = self.columns // self.group, 2 * self.codes.dtype.itemsize
        grids = self.grids[:groups, : self.rows].index_select(1, ids).transpose(0, 1).float()
        start = (ids.long() // _BLOCK_ROWS) * self._places.numel()
        places = self._places.index_select(0, ids % _BLOCK_ROWS)[:, : self.columns] + start[:, None]
        codes = (self.codes.flatten()[places // in_a_word].long() >> (places % in_a_word * 4)) & 15
        steps = codes.unflatten(1, (groups, self.group)).float() - _MIDDLE_CODE
        return (steps * grids[..., :1] + grids[..., 1:]).flatten(1).to(self.like.dtype)


def pack(rounded: RoundedWeight, dtype: torch.dtype, device: str, *, for_a_product: bool) -> PackedWeight:
    """A matrix of fewer rows than the kernel's block would be mostly padding, and is quick to unpack."""
    if rounded.bits == 8:
        return Int8Weight(rounded, dtype, device)
    has_a_kernel = for_a_product and len(rounded.codes) >= _BLOCK_ROWS
    return (Int4KernelWeight if has_a_kernel else Int4Weight)(rounded, dtype, device)


def _for_the_kernel(codes: torch.Tensor) -> torch.Tensor:
    if codes.is_cpu:
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
    pairs = codes[:, ::2] << 4 | codes[:, 1::2]
    return torch.ops.aten._convert_weight_to_int4pack(pairs.contiguous(), _CUDA_INNER_TILES)


@functools.cache
def _places_in_a_block(columns: int, device: str) -> torch.Tensor:
    """Return the half-byte at which the kernel's layout holds each code of a block.

    The layout depends on the processor, so it is found by packing each code's own number, four bits at a time.
    """
    numbers = torch.arange(_BLOCK_ROWS * columns, device=device)
    found = torch.zeros_like(numbers)
    for shift in range(0, len(numbers).bit_length(), 4):
        digits = (numbers >> shift & 15).to(torch.uint8).view(_BLOCK_ROWS, columns)
        pairs = _for_the_kernel(digits).flatten().view(torch.uint8)
        found |= torch.stack([pairs & 15, pairs >> 4], -1).flatten().long() << shift
    return found.argsort().int().view(_BLOCK_ROWS, columns)
