// RUN: irsched-opt %s -p stream-matmuls | filecheck %s

// Enough programs share a wide weight, so each takes whole sums.
// CHECK-LABEL: @wide(
// CHECK: irs.kernel "matmul"({{.*}}) for i0 < 8, i1 < 8192 reduce r0 < 1024 {
// CHECK: product
// CHECK-NOT: irs.kernel
irs.graph @wide(%x: bf16[8, 1024], %w: bf16[1024, 8192]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %w) -> bf16[8, 8192]
  irs.return(%y)
}

// A narrow one is cut along the sum, and the parts are added in a fixed order.
// CHECK-LABEL: @narrow(
// CHECK: irs.kernel "matmul"({{.*}}mut %partial) for i0 < 8, i1 < 8, i2 < 512 reduce r0 < 512 {
// CHECK: irs.kernel "sum"
irs.graph @narrow(%x: bf16[8, 4096], %w: bf16[4096, 512]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %w) -> bf16[8, 512]
  irs.return(%y)
}

// The library is faster with many rows, and tensor cores would round fp32.
// CHECK-LABEL: @kept(
// CHECK-COUNT-2: aten.mm.default
irs.graph @kept(%x: bf16[256, 1024], %w: bf16[1024, 8192], %a: f32[8, 1024], %b: f32[1024, 8192]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %w) -> bf16[256, 8192]
  %c, %c.t = irs.call "aten.mm.default"(%a, %b) -> f32[8, 8192]
  irs.return(%y, %c)
}
