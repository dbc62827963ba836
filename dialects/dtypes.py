"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    torch_name: str
    bytes: int
    # Kernels compute with the first three kinds. The others are only viewed and passed to calls.
    kind: Literal["bool", "int", "float", "opaque"]

    def __repr__(self) -> str:
        return self.name

    @property
    def arithmetic(self) -> DType:
        """The type that torch computes in."""
        return F32 if self.kind == "float" and self.bytes < 4 else self

    @property
    def limits(self) -> tuple[float, float]:
        if self.kind == "float":
            return float("-inf"), float("inf")
        if self.kind == "bool":
            return False, True
        values = 1 << 8 * self.bytes
        return (0, values - 1) if self is U8 else (-values // 2, values // 2 - 1)


BOOL = DType("i1", "bool", 1, "bool")
U8 = DType("u8", "uint8", 1, "int")
I32 = DType("i32", "int32", 4, "int")
I64 = DType("i64", "int64", 8, "int")
BF16 = DType("bf16", "bfloat16", 2, "float")
F32 = DType("f32", "float32", 4, "float")
F64 = DType("f64", "float64", 8, "float")

DTYPES = {
    dtype.name: dtype
    for dtype in (
        BOOL,
        U8,
        DType("i8", "int8", 1, "int"),
        DType("i16", "int16", 2, "int"),
        I32,
        I64,
        DType("f16", "float16", 2, "float"),
        BF16,
        F32,
        F64,
        DType("u16", "uint16", 2, "opaque"),
        DType("u32", "uint32", 4, "opaque"),
        DType("u64", "uint64", 8, "opaque"),
        DType("c32", "complex32", 4, "opaque"),
        DType("c64", "complex64", 8, "opaque"),
        DType("c128", "complex128", 16, "opaque"),
        DType("f8e4m3fn", "float8_e4m3fn", 1, "opaque"),
        DType("f8e4m3fnuz", "float8_e4m3fnuz", 1, "opaque"),
        DType("f8e5m2", "float8_e5m2", 1, "opaque"),
        DType("f8e5m2fnuz", "float8_e5m2fnuz", 1, "opaque"),
        DType("f8e8m0fnu", "float8_e8m0fnu", 1, "opaque"),
        DType("f4e2m1fnx2", "float4_e2m1fn_x2", 1, "opaque"),
    )
}
BY_TORCH_NAME = {dtype.torch_name: dtype for dtype in DTYPES.values()}
