// RUN: irsched-opt %s -p accumulate-matmuls | filecheck %s

// The second product is added onto the first.
// CHECK-LABEL: @sum(
// CHECK: "aten.addmm.out"(%a, %y, %w, out = mut %a)
// CHECK-NOT: aten.add.Tensor
irs.graph @sum(%x: f32[4, 8], %y: f32[4, 8], %w: f32[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> f32[4, 8]
  %b, %b.t = irs.call "aten.mm.default"(%y, %w) -> f32[4, 8]
  %c, %c.t = irs.call "aten.add.Tensor"(%a, %b) -> f32[4, 8]
  irs.return(%c)
}

// Not onto a product that is needed by itself.
// CHECK-LABEL: @kept(
// CHECK: aten.add.Tensor
irs.graph @kept(%x: f32[4, 8], %y: f32[4, 8], %w: f32[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> f32[4, 8]
  %b, %b.t = irs.call "aten.mm.default"(%y, %w) -> f32[4, 8]
  %c, %c.t = irs.call "aten.add.Tensor"(%a, %b) -> f32[4, 8]
  irs.return(%a, %c)
}

// Nor where their bits are added as another type.
// CHECK-LABEL: @bits(
// CHECK: aten.add.Tensor
irs.graph @bits(%x: f32[4, 8], %y: f32[4, 8], %w: f32[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> f32[4, 8]
  %b, %b.t = irs.call "aten.mm.default"(%y, %w) -> f32[4, 8]
  %av = irs.view %a -> i32[4, 8]
  %bv = irs.view %b -> i32[4, 8]
  %c, %c.t = irs.call "aten.add.Tensor"(%av, %bv) -> i32[4, 8]
  irs.return(%c)
}

// Keywords may name the operands in another order.
// CHECK-LABEL: @by_keyword(
// CHECK: aten.add.Tensor
irs.graph @by_keyword(%x: f32[8, 8], %w: f32[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %x) -> f32[8, 8]
  %b, %b.t = irs.call "aten.mm.default"(mat2 = %w, input = %x) -> f32[8, 8]
  %c, %c.t = irs.call "aten.add.Tensor"(%a, %b) -> f32[8, 8]
  irs.return(%c)
}
