// The report warns of a call that only moves memory, if that takes a real share of the step.
// RUN: irsched-opt %s --split-input-file -p estimate-costs --emit report | filecheck %s

// CHECK: library calls: aten.cumsum.default, aten.mm.default
// CHECK-NEXT: model.py:4:5: slow: aten.cumsum.default is not fused, and its memory traffic takes {{[0-9]+}}% of the step
// CHECK-NOT: slow
irs.graph @large(%x: bf16[4096, 4096]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> bf16[4096, 4096] loc("model.py":3:5)
  %z, %z.t = irs.call "aten.cumsum.default"(%y, 0) -> bf16[4096, 4096] loc("model.py":4:5)
  irs.return(%z)
}

// -----

// A small call is all launch, and what a custom operator does is unknown.
// CHECK: library calls: aten.cumsum.default, mine.norm.default
// CHECK-NOT: slow
irs.graph @small(%x: bf16[1024, 1024], %n: i64[8]) {
  %y, %y.t = irs.call "mine.norm.default"(%x) -> bf16[1024, 1024]
  %z, %z.t = irs.call "aten.cumsum.default"(%n, 0) -> i64[8]
  irs.return(%y, %z)
}
