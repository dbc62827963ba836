// An edge survives every pass, and keeps apart only its two ends.
// RUN: irsched-opt %s -p default,shuffle --print-between-passes > %t
// RUN: filecheck %s < %t

// There are as many edges from "exp" to the join, and from the join on, as there are passes.
// RUN: grep -c '^// IR after' %t > %t.passes
// RUN: grep -cF '%order = irs.control_deps() after(%early.t)' %t | diff %t.passes -
// RUN: grep -cE 'cos.* after\(%order[,)]' %t | diff %t.passes -

// Each end fuses with its other neighbour, and the copy goes. The two kernels read the same memory,
// and would be one but for the edge.
// CHECK-LABEL: IR after shuffle
// CHECK: irs.kernel "sin+exp"
// CHECK: irs.kernel "cos+tanh"(%x, mut %y)
// CHECK-NOT: irs.kernel
irs.graph @edge(%x: f32[64], mut %y: f32[64], mut %g: f32[64]) {
  %sum, %sum.t = irs.all_reduce(mut %g, group = "0", ranks = 2, op = "sum")
  %g.new, %wait.t = irs.wait(%sum)
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[64]
  %b, %early.t = irs.call "aten.exp.default"(%a) -> f32[64]
  %order = irs.control_deps() after(%early.t)
  %c, %late.t = irs.call "aten.cos.default"(%x) -> f32[64] after(%order)
  %d, %d.t = irs.call "aten.tanh.default"(%c) -> f32[64]
  %y.new, %copy.t = irs.mutate(mut %y, %d)
  irs.return(%b)
}
