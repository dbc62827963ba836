// RUN: irsched-opt %s -p irs-cse | filecheck %s

// Equal calls are computed once.
// CHECK-LABEL: @equal(
// CHECK-NEXT: "aten.sin.default"(%x)
// CHECK-NEXT: "aten.add.Tensor"(%a, %a)
irs.graph @equal(%x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %c, %c.t = irs.call "aten.add.Tensor"(%a, %b) -> f32[8]
  irs.return(%c)
}

// Numbers that only compare equal are different.
// CHECK-LABEL: @signed_zero(
// CHECK: "aten.add.Tensor"(%a, %b)
irs.graph @signed_zero(%x: f32[8]) {
  %a, %a.t = irs.call "aten.div.Tensor"(%x, 0.0) -> f32[8]
  %b, %b.t = irs.call "aten.div.Tensor"(%x, -0.0) -> f32[8]
  %c, %c.t = irs.call "aten.add.Tensor"(%a, %b) -> f32[8]
  irs.return(%c)
}

// The caller could tell two outputs from one.
// CHECK-LABEL: @both_returned(
// CHECK: irs.return(%a, %b)
irs.graph @both_returned(%x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.sin.default"(%x) -> f32[8]
  irs.return(%a, %b)
}

// So could a write to one of them.
// CHECK-LABEL: @overwritten(
// CHECK: "aten.add_.Tensor"(mut %a, %b)
irs.graph @overwritten(%x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %c, %c.t = irs.call "aten.add_.Tensor"(mut %a, %b)
  irs.return(%c)
}

// Random calls, and code that is not torch's, may give another result each time.
// CHECK-LABEL: @impure(
// CHECK: "aten.cat.default"([%a, %b, %c, %d, %e, %f])
irs.graph @impure(%fn: object) {
  %a, %a.t = irs.call "aten.rand.default"([8]) -> f32[8] {effects = ["random"]}
  %b, %b.t = irs.call "aten.rand.default"([8]) -> f32[8] follows(%a.t) {effects = ["random"]}
  %c, %c.t = irs.call "demo.next.default"() -> f32[8]
  %d, %d.t = irs.call "demo.next.default"() -> f32[8]
  %e, %e.t = irs.call "python.call"(%fn) -> f32[8]
  %f, %f.t = irs.call "python.call"(%fn) -> f32[8]
  %all, %all.t = irs.call "aten.cat.default"([%a, %b, %c, %d, %e, %f]) -> f32[48]
  irs.return(%all)
}

// Other ranks expect every collective.
// CHECK-LABEL: @collectives(
// CHECK-COUNT-2: irs.send(%x,
irs.graph @collectives(%x: f32[8]) {
  %a, %a.t = irs.send(%x, group = "0", ranks = 2, peer = 1)
  %b, %b.t = irs.send(%x, group = "0", ranks = 2, peer = 1) follows(%a.t)
  %a.done = irs.wait(%a)
  %b.done = irs.wait(%b)
  irs.return()
}
