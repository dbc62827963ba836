// RUN: irsched-opt %s -p lower-to-kernels,split-reductions | filecheck %s

// One long row would keep one program busy, so chunks are summed first and then their sums.
// CHECK-LABEL: @one_row(
// CHECK: irs.kernel "sum"(%x, mut %partial) for i0 < [[CHUNKS:[0-9]+]] reduce
// CHECK: irs.kernel "sum"(%partial{{.*}}) for reduce r0 < [[CHUNKS]] {
irs.graph @one_row(%x: f32[4194304]) {
  %y, %y.t = irs.call "aten.sum.default"(%x) -> f32[]
  irs.return(%y)
}

// Many rows fill the GPU as they are.
// CHECK-LABEL: @many_rows(
// CHECK: irs.kernel "sum"(%x, mut %y) for i0 < 4096 reduce r0 < 65536 {
// CHECK-NOT: irs.kernel
irs.graph @many_rows(%x: f32[4096, 65536]) {
  %y, %y.t = irs.call "aten.sum.dim_IntList"(%x, [1]) -> f32[4096]
  irs.return(%y)
}
