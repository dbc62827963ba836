// RUN: irsched-opt %s -p lower-to-kernels,fuse,irs-dce | filecheck %s

// Vertically: a consumer computes its operand itself.
// CHECK-LABEL: @vertical(
// CHECK-NEXT: irs.empty
// CHECK-NEXT: irs.kernel "sin+exp"(%x, mut %b)
// CHECK-NOT: irs.kernel
irs.graph @vertical(%x: f32[s0]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[s0]
  %b, %b.t = irs.call "aten.exp.default"(%a) -> f32[s0]
  irs.return(%b)
}

// Not if a call needs the one and feeds the other.
// CHECK-LABEL: @call_between(
// CHECK: irs.kernel "sin"
// CHECK: irs.call "aten.mm.default"
// CHECK: irs.kernel "add"
// CHECK-SAME: not fused with {{.*}} at model.py:3:5: another step has to run between them
irs.graph @call_between(%x: f32[8, 8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8, 8] loc("model.py":3:5)
  %b, %b.t = irs.call "aten.mm.default"(%a, %x) -> f32[8, 8]
  %c, %c.t = irs.call "aten.add.Tensor"(%a, %b) -> f32[8, 8]
  irs.return(%c)
}

// Horizontally: two readers share one load.
// CHECK-LABEL: @horizontal(
// CHECK: irs.kernel "sin+cos"(%x, mut %a, mut %b)
// CHECK-NEXT: v0 = load f32 %x[i0]
// CHECK-NOT: load
irs.graph @horizontal(%x: f32[64]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[64]
  %b, %b.t = irs.call "aten.cos.default"(%x) -> f32[64]
  irs.return(%a, %b)
}

// With nothing to share, they stay apart.
// CHECK-LABEL: @unrelated(
// CHECK: irs.kernel "sin"
// CHECK: irs.kernel "cos"
irs.graph @unrelated(%x: f32[64], %y: f32[64]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[64]
  %b, %b.t = irs.call "aten.cos.default"(%y) -> f32[64]
  irs.return(%a, %b)
}

// A reduction takes in what comes before it, and what follows for each row and each column.
// CHECK-LABEL: @epilogue(
// CHECK-NEXT: irs.empty
// CHECK-NEXT: irs.kernel "exp+sum+rsqrt+mul"(%x, mut %y) for i0 < 512 reduce r0 < 64 {
// CHECK-NOT: irs.kernel
irs.graph @epilogue(%x: f32[512, 64]) {
  %e, %e.t = irs.call "aten.exp.default"(%x) -> f32[512, 64]
  %s, %s.t = irs.call "aten.sum.dim_IntList"(%e, [1], true) -> f32[512, 1]
  %r, %r.t = irs.call "aten.rsqrt.default"(%s) -> f32[512, 1]
  %y, %y.t = irs.call "aten.mul.Tensor"(%e, %r) -> f32[512, 64]
  irs.return(%y)
}

// Not a reduction over its rows, which needs them all.
// CHECK-LABEL: @across_rows(
// CHECK: irs.kernel "sum"
// CHECK: irs.kernel "amax"{{.*}}their loops do not line up
irs.graph @across_rows(%x: f32[512, 64]) {
  %s, %s.t = irs.call "aten.sum.dim_IntList"(%x, [1]) -> f32[512]
  %m, %m.t = irs.call "aten.amax.default"(%s, [0]) -> f32[]
  irs.return(%m)
}

// These two would merge, but then the second transfer could not start until the first ended.
// CHECK-LABEL: @start_after_wait(
// CHECK: irs.kernel "sin"
// CHECK: irs.send
// CHECK: irs.wait(%first)
// CHECK: irs.kernel "add"{{.*}}a collective would have to wait for another
irs.graph @start_after_wait(%x: f32[64], mut %w: f32[64]) {
  %first, %first.t = irs.all_reduce(mut %w, group = "0", ranks = 2, op = "sum")
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[64]
  %second, %second.t = irs.send(%a, group = "0", ranks = 2, peer = 1) follows(%first.t)
  %w.new, %first.done = irs.wait(%first)
  %b, %b.t = irs.call "aten.add.Tensor"(%a, %w.new) -> f32[64]
  %second.done = irs.wait(%second)
  irs.return(%b)
}

// They do merge if the second transfer comes after that wait anyway.
// CHECK-LABEL: @start_after_wait_anyway(
// CHECK: irs.wait(%first)
// CHECK: irs.kernel "sin+add"
// CHECK: irs.send
irs.graph @start_after_wait_anyway(%x: f32[64], mut %w: f32[64]) {
  %first, %first.t = irs.all_reduce(mut %w, group = "0", ranks = 2, op = "sum")
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[64]
  %w.new, %first.done = irs.wait(%first)
  %second, %second.t = irs.send(%a, group = "0", ranks = 2, peer = 1) follows(%first.t) after(%first.done)
  %b, %b.t = irs.call "aten.add.Tensor"(%a, %w.new) -> f32[64]
  %second.done = irs.wait(%second)
  irs.return(%b)
}
