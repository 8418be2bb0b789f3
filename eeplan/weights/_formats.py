"""How a quantised matrix is stored, and the names by which people call a checkpoint's precision."""

import math
from typing import NamedTuple


class Format(NamedTuple):
    """Elements of `bits`, and `scale_bytes` for each block of them, zero point included.

    A block that has no size spans the matrix: `block_rows=1` alone is a scale for each output channel.
    """

    bits: int
    scale_bytes: float = 0
    block_rows: int = 0
    block_columns: int = 0

    def nbytes(self, rows: int, columns: int) -> int:
        down = math.ceil(rows / self.block_rows) if self.block_rows else 1
        across = math.ceil(columns / self.block_columns) if self.block_columns else 1
        return math.ceil(rows * columns * self.bits / 8 + down * across * self.scale_bytes)


def grouped(bits: int, group: int, zero_point: bool = False) -> Format:
    """Integers with a 16-bit scale for each `group` inputs of a channel, or for the whole channel if it is 0."""
    zero_point_bytes = bits / 8 if zero_point else 0
    return Format(bits, scale_bytes=2 + zero_point_bytes, block_rows=1, block_columns=group)


FP8 = Format(8, scale_bytes=4)
FP8_BLOCKS = Format(8, scale_bytes=4, block_rows=128, block_columns=128)
INT8 = Format(8, scale_bytes=4, block_rows=1)
INT4 = grouped(4, 128, zero_point=True)
MXFP8 = Format(8, scale_bytes=1, block_rows=1, block_columns=32)
MXFP4 = Format(4, scale_bytes=1, block_rows=1, block_columns=32)
NVFP4 = Format(4, scale_bytes=1, block_rows=1, block_columns=16)


class Precision(NamedTuple):
    """What such checkpoints usually are. None is unquantised; a dense model is all `experts`."""

    experts: Format | None
    others: Format | None


PRECISIONS = {
    "bf16": Precision(None, None),
    "fp16": Precision(None, None),
    "fp8": Precision(FP8, FP8),
    "mxfp8": Precision(MXFP8, MXFP8),
    "int8": Precision(INT8, INT8),
    "w8a8": Precision(INT8, INT8),
    "w8a16": Precision(INT8, INT8),
    "w4a8": Precision(Format(4, scale_bytes=4, block_rows=1), INT8),
    "w4afp8": Precision(grouped(4, 128), FP8_BLOCKS),
    "w4a4": Precision(MXFP4, MXFP8),
    "w4a16": Precision(INT4, None),
    "int4": Precision(INT4, None),
    "awq": Precision(INT4, INT4),
    "gptq": Precision(INT4, INT4),
    "fp4": Precision(NVFP4, None),
    "nvfp4": Precision(NVFP4, None),
    "mxfp4": Precision(MXFP4, None),
}
