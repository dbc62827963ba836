// RUN: irsched-opt %s -p 'widen-matmuls{wide_products=true}' | filecheck %s
// RUN: irsched-opt %s -p widen-matmuls | filecheck %s --check-prefix ELSEWHERE
// ELSEWHERE-NOT: mm.dtype

// CHECK-LABEL: @summed(
// CHECK: %a, %a.t = irs.call "aten.mm.dtype"(%x, %w, torch.float32) -> f32[4, 8]
// CHECK-NOT: aten._to_copy
// CHECK: irs.all_reduce(mut %a,
irs.graph @summed(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %sum, %sum.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}

// Only one product at a time waits for its sum at twice the size.
// CHECK-LABEL: @waiting(
// CHECK: %a, %a.t = irs.call "aten.mm.dtype"
// CHECK: %b, %b.t = irs.call "aten.mm.default"
irs.graph @waiting(%x: bf16[8, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[8, 8]
  %b, %b.t = irs.call "aten.mm.default"(%w, %x) -> bf16[8, 8]
  %c, %c.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[8, 8]
  %d, %d.t = irs.call "aten._to_copy.default"(%b, dtype = torch.float32) -> f32[8, 8]
  %sum, %sum.t = irs.all_reduce(mut %c, mut %d, group = "0", ranks = 2, op = "sum")
  %e, %f, %wait.t = irs.wait(%sum)
  irs.return(%e, %f)
}

// Whatever could see the product by itself gets it rounded.
// CHECK-LABEL: @kept(
// CHECK-NOT: mm.dtype
irs.graph @kept(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %sum, %sum.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%a, %c)
}

irs.graph @returned(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  irs.return(%b)
}

irs.graph @partly_summed(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %half = irs.view %b -> f32[2, 8]
  %sum, %sum.t = irs.all_reduce(mut %half, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}

irs.graph @largest(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %sum, %sum.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "max")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}

irs.graph @lent(%x: bf16[4, 8], %w: bf16[8, 8], mut %kept: f32[4, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %new, %copy.t = irs.mutate(mut %kept, %b)
  %out = irs.empty -> f32[2, 8]
  %sum, %sum.t = irs.reduce_scatter(mut %out, %new, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}

// The cast will fuse into this copy, which has to stay.
irs.graph @transposed(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %turned = irs.view %b -> f32[8, 4] strides [1, 8]
  %out = irs.empty -> f32[8, 4]
  %new, %copy.t = irs.mutate(mut %out, %turned)
  %sum, %sum.t = irs.all_reduce(mut %new, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}

irs.graph @by_keyword(%x: bf16[4, 8], %w: bf16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(mat2 = %w, input = %x) -> bf16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %sum, %sum.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}

// A loss scaler counts on float16 to overflow.
irs.graph @half(%x: f16[4, 8], %w: f16[8, 8]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> f16[4, 8]
  %b, %b.t = irs.call "aten._to_copy.default"(%a, dtype = torch.float32) -> f32[4, 8]
  %sum, %sum.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum")
  %c, %wait.t = irs.wait(%sum)
  irs.return(%c)
}
