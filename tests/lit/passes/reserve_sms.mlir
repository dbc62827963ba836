// RUN: irsched-opt %s -p reserve-sms | filecheck %s
// RUN: irsched-opt %s -p reserve-sms --emit python | filecheck %s --check-prefix PYTHON

// The first matmul leaves SMs to the sum. The second sees too little of the sum to do so.
// CHECK: %a, %a.t = {{.*}}spare_sms = 16
// CHECK-NOT: spare_sms
// PYTHON: = blas.sparing(operator('aten.mm.default'), 16, device)
irs.graph @beside(mut %g: f32[1024], %x: f32[64, 64]) {
  %sum, %sum.t = irs.all_reduce(mut %g, group = "0", ranks = 2, op = "sum") {cost_ns = 120000}
  %a, %a.t = irs.call "aten.mm.default"(%x, %x) -> f32[64, 64] {cost_ns = 100000}
  %b, %b.t = irs.call "aten.mm.default"(%a, %x) -> f32[64, 64] {cost_ns = 100000}
  %g.new, %wait.t = irs.wait(%sum)
  irs.return(%b)
}
