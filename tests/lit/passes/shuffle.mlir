// The seed picks the order, and every order keeps to the edges.
// RUN: irsched-opt %s -p 'shuffle{seed=1}' -o %t.one && filecheck %s < %t.one
// RUN: irsched-opt %s -p 'shuffle{seed=2}' -o %t.two && filecheck %s < %t.two
// RUN: not diff %t.one %t.two
// RUN: irsched-opt %s -p 'shuffle{seed=1}' | diff %t.one -

// The readers are free among themselves, but come before the write.
// CHECK-LABEL: @readers(
// CHECK-DAG: "aten.sin.default"
// CHECK-DAG: "aten.cos.default"
// CHECK-DAG: "aten.tan.default"
// CHECK-DAG: "aten.exp.default"
// CHECK: "aten.zero_.default"
irs.graph @readers(mut %x: f32[8]) {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.cos.default"(%x) -> f32[8]
  %c, %c.t = irs.call "aten.tan.default"(%x) -> f32[8]
  %d, %d.t = irs.call "aten.exp.default"(%x) -> f32[8]
  %x.new, %t = irs.call "aten.zero_.default"(mut %x) after(%a.t, %b.t, %c.t, %d.t)
  irs.return(%a, %b, %c, %d)
}

// A symbol is an edge too.
// CHECK-LABEL: @symbol(
// CHECK-NEXT: irs.item
irs.graph @symbol(%count: i64[]) {
  %n, %n.t = irs.item(%count) -> int<u0>
  %a, %a.t = irs.call "aten.zeros.default"([u0]) -> f32[u0]
  %b, %b.t = irs.call "aten.ones.default"([u0]) -> f32[u0]
  irs.return(%a, %b)
}
