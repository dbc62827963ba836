// RUN: irsched-opt %s -p plan-memory | filecheck %s

// A temporary is freed after its last reader, and lists them all. Inputs and outputs are not freed.
// CHECK-LABEL: @temporary(
// CHECK-NEXT: "aten.sin.default"
// CHECK-NEXT: "aten.cos.default"
// CHECK-NEXT: "aten.tan.default"
// CHECK-NEXT: irs.free(mut %a) after(%b.t, %c.t)
// CHECK-NEXT: irs.return
irs.graph @temporary(%x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.cos.default"(%a) -> f32[8]
  %c, %c.t = irs.call "aten.tan.default"(%a) -> f32[8]
  irs.return(%b, %c)
}

// What a collective reads is not freed at its start, but after its wait.
// CHECK-LABEL: @in_flight(
// CHECK: irs.send
// CHECK-NEXT: irs.wait
// CHECK-NEXT: irs.free(mut %a) after(%wait.t)
irs.graph @in_flight(%x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %send, %send.t = irs.send(%a, group = "0", ranks = 2, peer = 1)
  %wait.t = irs.wait(%send)
  irs.return()
}
