// RUN: irsched-opt %s -p lower-to-kernels | filecheck %s
// RUN: irsched-opt %s -p 'lower-to-kernels{deterministic=true}' | filecheck %s --check-prefix EXACT

// Views and broadcasts become addresses.
// CHECK-LABEL: @pointwise(
// CHECK: irs.kernel "add"(%x, %bias, mut %y) for i0 < 4, i1 < 8 {
// CHECK-NEXT: v0 = load f32 %x[i0 + 4*i1]
// CHECK-NEXT: v1 = load f32 %bias[i1]
// CHECK-NEXT: v2 = add v0, v1
// CHECK-NEXT: store %y[8*i0 + i1] = v2
irs.graph @pointwise(%x: f32[8, 4], %bias: f32[8]) {
  %t = irs.view %x -> f32[4, 8] strides [1, 4]
  %y, %y.t = irs.call "aten.add.Tensor"(%t, %bias) -> f32[4, 8]
  irs.return(%y)
}

// A reduction of narrow floats adds up in f32.
// CHECK-LABEL: @reduction(
// CHECK: irs.kernel "sum"(%x, mut %y) for i0 < s0 reduce r0 < 64 {
// CHECK: v1 = cast f32 v0
// CHECK-NEXT: v2 = sum v1
// CHECK-NEXT: v3 = cast bf16 v2
irs.graph @reduction(%x: bf16[s0, 64]) {
  %y, %y.t = irs.call "aten.sum.dim_IntList"(%x, [1]) -> bf16[s0]
  irs.return(%y)
}

// An operator without a rule stays a call, as does one on the host or on an opaque dtype.
// CHECK-LABEL: @calls(
// CHECK-NEXT: irs.call "aten.mm.default"
// CHECK-NEXT: irs.call "aten.neg.default"(%host)
// CHECK-NEXT: irs.call "aten.neg.default"(%complex)
irs.graph @calls(%x: f32[8, 8], %host: f32[8] on "cpu", %complex: c64[8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %x) -> f32[8, 8]
  %b, %b.t = irs.call "aten.neg.default"(%host) -> f32[8] on "cpu"
  %c, %c.t = irs.call "aten.neg.default"(%complex) -> c64[8]
  irs.return(%a, %b, %c)
}

// A scatter that accumulates is atomic, so it is left to torch if results must repeat.
// CHECK-LABEL: @scatter(
// CHECK: store sum %x[lookup(
// EXACT-LABEL: @scatter(
// EXACT-NEXT: irs.call "aten.index_add_.default"
irs.graph @scatter(mut %x: f32[16], %at: i64[100], %y: f32[100]) {
  %x.new, %t = irs.call "aten.index_add_.default"(mut %x, 0, %at, %y)
  irs.return()
}

// Shapes that do not broadcast stay a call, so that torch says what is wrong with them.
// CHECK-LABEL: @mismatched(
// CHECK: irs.call "aten.add.Tensor"
irs.graph @mismatched(%x: f32[8]) {
  %half = irs.view %x -> f32[4]
  %y, %y.t = irs.call "aten.add.Tensor"(%x, %half) -> f32[8]
  irs.return(%y)
}

// So do arguments that make no sense.
// CHECK-LABEL: @nonsense(
// CHECK: irs.call "aten.add.Scalar"
// CHECK: irs.call "aten.roll.default"
// CHECK: irs.call "aten.embedding.default"
irs.graph @nonsense(%x: i64[8]) {
  %a, %a.t = irs.call "aten.add.Scalar"(%x, "1") -> i64[8]
  %b, %b.t = irs.call "aten.roll.default"(%x, [1, 2], [0]) -> i64[8]
  %one = irs.view %x -> i64[]
  %c, %c.t = irs.call "aten.embedding.default"(%one, %one) -> i64[]
  irs.return(%a, %b, %c)
}
