// RUN: irsched-opt %s -p 'lower-to-kernels,bucket{latency_us=100 bus_gb_per_s=100 coalesces}' | filecheck %s
// RUN: irsched-opt %s -p 'lower-to-kernels,bucket{latency_us=100 bus_gb_per_s=100}' | filecheck %s --check-prefix PACK
// RUN: irsched-opt %s -p 'lower-to-kernels,bucket{latency_us=1 bus_gb_per_s=100}' | filecheck %s --check-prefix NEAR

// Three sums become one. Their producers write the bucket and their consumer reads it.
// CHECK-LABEL: @packed(
// CHECK-SAME: rewritten =
// CHECK-NOT: "copy"
// CHECK: irs.all_reduce(mut %bucket{{[_0-9]*}}, group
// CHECK-NOT: irs.all_reduce
// CHECK-NOT: "copy"
// CHECK: irs.return
// Where latency is low, a bucket would not pay for the ranks' agreeing on it.
// NEAR-LABEL: @packed(
// NEAR-COUNT-3: irs.all_reduce
irs.graph @packed(%x: f32[5]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[5]
  %fa, %fa.t = irs.all_reduce(mut %a, group = "0", ranks = 2, op = "sum")
  %sa, %sa.t = irs.wait(%fa)
  %b, %b.t = irs.call "aten.cos.default"(%x) -> f32[5]
  %fb, %fb.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum") follows(%fa.t)
  %sb, %sb.t = irs.wait(%fb)
  %c, %c.t = irs.call "aten.exp.default"(%x) -> f32[5]
  %fc, %fc.t = irs.all_reduce(mut %c, group = "0", ranks = 2, op = "sum") follows(%fb.t)
  %sc, %sc.t = irs.wait(%fc)
  %y, %y.t = irs.call "aten.addcmul.default"(%sa, %sb, %sc) -> f32[5]
  irs.return(%y)
}

// The caller's tensors are coalesced where they lie. Another reduction has no place among them,
// and neither has a sum of what one of them gives. A bucket of sums stands at its last member.
// CHECK-LABEL: @coalesced(
// CHECK: irs.all_reduce(mut %b, group = "0", ranks = 2, op = "max")
// CHECK: irs.all_reduce(mut %a, mut %c, group = "0", ranks = 2, op = "sum")
// CHECK: irs.all_reduce(mut %a_1, group = "0", ranks = 2, op = "sum")
// NEAR-LABEL: @coalesced(
// For a backend that would send them one by one, they are copied together.
// PACK-LABEL: @coalesced(
// PACK: irs.all_reduce(mut %b, group = "0", ranks = 2, op = "max")
// PACK: irs.all_reduce(mut %bucket{{[_0-9]*}}, group = "0", ranks = 2, op = "sum")
irs.graph @coalesced(mut %a: f32[5], mut %b: f32[6], mut %c: f32[7]) {
  %fa, %fa.t = irs.all_reduce(mut %a, group = "0", ranks = 2, op = "sum")
  %sa, %sa.t = irs.wait(%fa)
  %fb, %fb.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "max") follows(%fa.t)
  %sb, %sb.t = irs.wait(%fb)
  %fc, %fc.t = irs.all_reduce(mut %c, group = "0", ranks = 2, op = "sum") follows(%fb.t)
  %sc, %sc.t = irs.wait(%fc)
  %fd, %fd.t = irs.all_reduce(mut %sa, group = "0", ranks = 2, op = "sum") follows(%fc.t)
  %sd, %sd.t = irs.wait(%fd)
  irs.return()
}

// A size that ranks may disagree on decides nothing.
// CHECK-LABEL: @symbolic(
// CHECK-COUNT-2: irs.all_reduce
irs.graph @symbolic(mut %a: f32[s0], mut %b: f32[s0]) {
  %fa, %fa.t = irs.all_reduce(mut %a, group = "0", ranks = 2, op = "sum")
  %fb, %fb.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum") follows(%fa.t)
  %sa, %sa.t = irs.wait(%fa)
  %sb, %sb.t = irs.wait(%fb)
  irs.return()
}

// An edge to a wait or from a start gives a collective a place, as control_deps does.
// CHECK-LABEL: @late_wait(
// CHECK-COUNT-2: irs.all_reduce
irs.graph @late_wait(mut %a: f32[5], mut %b: f32[6]) {
  %fa, %fa.t = irs.all_reduce(mut %a, group = "0", ranks = 2, op = "sum")
  %fb, %fb.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum") follows(%fa.t)
  %sa, %sa.t = irs.wait(%fa)
  %y, %y.t = irs.call "aten.sin.default"(%sa) -> f32[5]
  %sb, %sb.t = irs.wait(%fb) after(%y.t)
  irs.return(%y)
}

// CHECK-LABEL: @after_start(
// CHECK-COUNT-2: irs.all_reduce
irs.graph @after_start(mut %a: f32[5], mut %b: f32[6], %x: f32[4]) {
  %fa, %fa.t = irs.all_reduce(mut %a, group = "0", ranks = 2, op = "sum")
  %fb, %fb.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum") follows(%fa.t)
  %y, %y.t = irs.call "aten.sin.default"(%x) -> f32[4] after(%fb.t)
  %sa, %sa.t = irs.wait(%fa)
  %sb, %sb.t = irs.wait(%fb)
  irs.return(%y)
}

// A kernel reads a number on the host from a buffer of its own.
// CHECK-LABEL: @host(
// CHECK: irs.all_reduce(mut %bucket
// CHECK: irs.mutate
// CHECK: irs.kernel "mul"
irs.graph @host(%x: f32[5], %p: f32[] on "cpu") {
  %a, %a.t = irs.call "aten.sin.default"(%p) -> f32[] on "cpu"
  %fa, %fa.t = irs.all_reduce(mut %a, group = "0", ranks = 2, op = "sum")
  %sa, %sa.t = irs.wait(%fa)
  %b, %b.t = irs.call "aten.cos.default"(%p) -> f32[] on "cpu"
  %fb, %fb.t = irs.all_reduce(mut %b, group = "0", ranks = 2, op = "sum") follows(%fa.t)
  %sb, %sb.t = irs.wait(%fb)
  %c, %c.t = irs.call "aten.exp.default"(%p) -> f32[] on "cpu"
  %fc, %fc.t = irs.all_reduce(mut %c, group = "0", ranks = 2, op = "sum") follows(%fb.t)
  %sc, %sc.t = irs.wait(%fc)
  %y, %y.t = irs.call "aten.mul.Tensor"(%x, %sb) -> f32[5]
  irs.return(%y)
}
