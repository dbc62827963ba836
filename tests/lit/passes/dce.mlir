// RUN: irsched-opt %s -p irs-dce | filecheck %s

// What nothing observes goes, writes to a temporary included.
// CHECK-LABEL: @unused(
// CHECK-NEXT: irs.return()
irs.graph @unused(%x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.neg_.default"(mut %a)
  irs.return()
}

// The caller sees a write to an input. A dead reader takes its edge with it.
// CHECK-LABEL: @input(
// CHECK-NEXT: "aten.neg_.default"(mut %x){{$}}
irs.graph @input(mut %x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.neg_.default"(mut %x) after(%a.t)
  irs.return()
}

// Collectives, effects and asserts stay, though nothing uses them.
// CHECK-LABEL: @effects(
// CHECK: irs.all_reduce
// CHECK-NEXT: irs.wait
// CHECK-NEXT: "aten.rand.default"
// CHECK-NEXT: irs.assert
irs.graph @effects(%ok: object) {
  %x = irs.empty -> f32[8]
  %sum, %sum.t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "sum")
  %x.new, %wait.t = irs.wait(%sum)
  %r, %r.t = irs.call "aten.rand.default"([8]) -> f32[8] {effects = ["random"]}
  %assert.t = irs.assert(%ok, "no")
  irs.return()
}

// An item stays as long as its symbol is used.
// CHECK-LABEL: @symbols(
// CHECK-NEXT: irs.item(%a)
// CHECK-NEXT: "aten.zeros.default"
irs.graph @symbols(%a: i64[], %b: i64[]) {
  %m, %m.t = irs.item(%a) -> int<u0>
  %n, %n.t = irs.item(%b) -> int<u1>
  %z, %z.t = irs.call "aten.zeros.default"([u0]) -> f32[u0]
  irs.return(%z)
}

// A kernel loses the stores that nobody reads, and keeps its remarks.
// CHECK-LABEL: @store(
// CHECK: irs.kernel "both"(%x, mut %a) {remarks = ["why"]}
// CHECK-NOT: cos
irs.graph @store(%x: f32[8]) {
  %a = irs.empty -> f32[8]
  %b = irs.empty -> f32[8]
  %a.new, %b.new, %t = irs.kernel "both"(%x, mut %a, mut %b) {remarks = ["why"]} for i0 < 8 {
    v0 = load f32 %x[i0]
    v1 = sin v0
    v2 = cos v0
    store %a[i0] = v1
    store %b[i0] = v2
  }
  irs.return(%a.new)
}
