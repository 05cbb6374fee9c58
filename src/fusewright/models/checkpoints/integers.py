"""The matrices of AWQ, GPTQ and compressed-tensors, whose value is (code − zero point) × scale, in MLX's layout.

For N rows, K columns and G groups, with * on the axis whose codes are one little-endian bit stream in int32 words:

| Layout | Codes | Zero points | Scales |
|---|---|---|---|
| AWQ | `qweight` [K, N*]; a word has its even codes first | `qzeros` [G, N*], likewise | `scales` [G, N] |
| GPTQ | `qweight` [K*, N] | `qzeros` [G, N*], less 1 unless in v2 | `scales` [G, N] |
| compressed-tensors | `weight_packed` [N, K*], or `weight` in int8 | `weight_zero_point` [N*, G], or in int8; none if symmetric | `weight_scale` [N, G] |
"""  # noqa: E501

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusewright.formats import affine
from fusewright.models.checkpoints.integer_forms import PER_CHANNEL, Form
from fusewright.models.checkpoints.shards import Shards, Stored
from fusewright.runtime import checks
from fusewright.runtime.sizes import ceil_div

CODES = (".qweight", ".weight_packed")
# For activations and KV caches, which stay in floating point here.
UNREAD = tuple(f".{of}_{part}" for of in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point"))


def name_as_weights(shards: Shards) -> None:
    """Gives each matrix's codes the name of its dense weight, by which it is looked for."""
    for name in [name for name in shards.unused if name.endswith(CODES)]:  # a tower's are not among these
        if (usual := f"{name.rpartition('.')[0]}.weight") not in shards:  # otherwise it is left over, and reported
            shards.rename(name, usual)


def is_spare(name: str, shards: Shards) -> bool:
    """Also the bias of zeros that AutoGPTQ long gave to every layer that had none."""
    is_bias = name.endswith(".bias") and f"{name.removesuffix('bias')}qzeros" in shards
    return name.endswith(UNREAD) or (is_bias and not shards.tensors[name].read().any())


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, which may end anywhere in a word."""
    return affine.unpack(torch.nn.functional.pad(words, (0, -words.shape[1] % bits)), bits)[:, :count]


def _from_awq(words: Tensor) -> Tensor:
    return affine.unpack(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def _unsigned(signed: Tensor) -> Tensor:
    return signed.view(torch.uint8) ^ 128


@dataclass(frozen=True)
class Matrix:
    """One on disk.

    Attributes:
        span: the columns that share a scale there. The last group may have fewer.
        order: each column's group, if that is stored.
    """

    form: Form
    shape: tuple[int, ...]
    bits: int
    span: int
    codes: Stored
    scales: Stored
    zeros: Stored | None
    order: Stored | None

    @property
    def group_size(self) -> int:
        """A wider group becomes several with the same factors."""
        return math.gcd(self.span, self.shape[1], max(affine.GROUP_SIZES))

    def words(self, device: torch.device) -> Tensor:
        stored = self.codes.read().to(device)
        if self.form.layout == "awq":
            return affine.pack(_from_awq(stored), self.bits)
        if self.form.layout != "compressed-tensors":
            return stored.T
        return affine.pack(_unsigned(stored), 8) if stored.dtype == torch.int8 else stored

    def _zero_points(self) -> Tensor:
        """As codes, in a shape that broadcasts to [N, G]."""
        rows, bits, middle = self.shape[0], self.bits, 2 ** (self.bits - 1)
        if self.zeros is None:
            return torch.tensor(middle, device="cpu")
        stored = self.zeros.read()
        if stored.dtype == torch.int8:
            return stored.int() + middle
        if self.form.layout == "awq":
            return _from_awq(stored)
        if self.form.layout == "compressed-tensors":
            return _unpacked(stored.T, bits, rows).T
        if self.form.layout == "gptq_v2":
            zeros = _unpacked(stored, bits, rows).T
        elif bits == 3:
            zeros = (_unpacked(stored, bits, rows).T + 1) % 8
        else:  # the ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour
            zeros = _unpacked((stored.long() + (2**32 - 1) // (2**bits - 1)).int(), bits, rows).T
        if self.form.symmetric and (zeros != middle).any():
            raise ValueError(
                f"{self.zeros} holds other zero points than {middle}, though the config has sym;"
                f" that or its checkpoint_format, {self.form.layout!r}, is wrong"
            )
        return zeros

    def factors(self) -> Tensor:
        """Scales and biases [2, N, K / group size] in fp32, which holds any 16-bit scale times a zero point."""
        rows, columns = self.shape
        groups = torch.arange(columns, device="cpu") // self.span
        if self.order is not None and (self.order.read() != groups).any():
            raise ValueError(f"{self.order} is an act-order permutation; accepted: groups that are runs of columns")
        scales = self.scales.read().float()
        scales = scales if self.form.layout == "compressed-tensors" else scales.T
        factors = torch.stack([scales, -scales * self._zero_points()])
        if not factors.isfinite().all():
            raise ValueError(f"{self.scales} holds a value that is NaN or infinite")
        return factors[:, :, groups[:: self.group_size]].expand(2, rows, -1)


def _bits(codes: Stored, form: Form, rows: int, columns: int) -> int:
    if codes.dtype == torch.int8 and form.layout == "compressed-tensors":
        shapes = {(rows, columns): 8}
    elif form.layout == "awq":
        shapes = {(columns, rows // 8): 4} if rows % 8 == 0 else {}
    else:
        codes.require(codes.shape, torch.int32)
        shapes = {(rows, columns * bits // 32): bits for bits in form.bits}
        shapes = shapes if form.layout == "compressed-tensors" else {key[::-1]: bits for key, bits in shapes.items()}
    if codes.shape not in shapes:
        accepted = " or ".join(f"{list(shape)} at {bits} bits" for shape, bits in shapes.items()) or "rows in eights"
        raise ValueError(f"{codes} has shape {list(codes.shape)}; accepted: {accepted}")
    return shapes[codes.shape]


def _span(scales: Stored, groups: int, form: Form, columns: int) -> int:
    spans = [columns if size == PER_CHANNEL else size for size in form.group_sizes]
    fitting = [span for span in spans if ceil_div(columns, span) == groups]
    if len({min(span, columns) for span in fitting}) != 1:
        accepted = f"those of {columns} columns for one group_size in the config, which has {list(form.group_sizes)}"
        raise ValueError(f"{scales} has {groups} groups; accepted: {accepted}")
    return fitting[0]


def find(shards: Shards, form: Form, path: str, shape: tuple[int, ...]) -> Matrix:
    """The matrix of the module at `path`, with every shape checked."""

    def optional(part: str) -> Stored | None:
        return shards[f"{path}.{part}"] if f"{path}.{part}" in shards else None

    codes = shards[f"{path}.weight"]
    if len(shape) != 2 or shape[1] % min(affine.GROUP_SIZES):
        raise ValueError(f"{codes} packs a weight of {list(shape)}; accepted: a matrix whose columns 32 divides")
    rows, columns = shape
    bits = _bits(codes, form, rows, columns)
    words = ceil_div(rows * bits, 32)
    if form.layout != "compressed-tensors":
        codes.require(codes.shape, torch.int32)
        scales, order = shards[f"{path}.scales"], optional("g_idx")
        zeros: Stored | None = shards[f"{path}.qzeros"]
        groups = (scales.shape or (0,))[0]
        scales.require((groups, rows), *checks.FLOAT_DTYPES)
        shards[f"{path}.qzeros"].require((groups, words), torch.int32)
    else:
        scales, order, _ = shards[f"{path}.weight_scale"], optional("weight_g_idx"), optional("weight_shape")
        zeros = shards[f"{path}.weight_zero_point"] if form.symmetric is False else optional("weight_zero_point")
        if math.prod(scales.shape) == 1:  # one for the whole matrix
            scales = replace(scales, shape=(1, 1))
            zeros = replace(zeros, shape=(1, 1)) if zeros is not None and math.prod(zeros.shape) == 1 else zeros
        else:
            scales.require((rows, scales.shape[-1]))
        groups = scales.shape[1]
        scales.require(scales.shape, *checks.FLOAT_DTYPES)
        if zeros is not None:
            zeros.require(scales.shape if zeros.dtype == torch.int8 else (words, groups), torch.int8, torch.int32)
    if order is not None:
        order.require((columns,), torch.int32, torch.int64)
    return Matrix(form, shape, bits, _span(scales, groups, form, columns), codes, scales, zeros, order)


def read(matrices: Sequence[Matrix], shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """MLX's words, scales and biases for a matrix, or for a table of these.

    The factors keep the dtype of the stored scales if that holds every bias exactly, and are otherwise in fp32.
    """
    first, (*outer, columns) = matrices[0], shape
    words = torch.empty((len(matrices), outer[-1], columns * first.bits // 32), dtype=torch.int32, device=device)
    factors = words.new_empty((2, *words.shape[:2], columns // first.group_size), dtype=torch.float32)
    for index, matrix in enumerate(matrices):
        words[index], factors[:, index] = matrix.words(device), matrix.factors()
    narrow = factors.to(first.scales.dtype)
    scales, biases = (narrow if torch.equal(narrow.float(), factors) else factors).view(2, *outer, -1)
    return words.view(*outer, -1), scales, biases
