// The costs are given, so that these decisions do not depend on the estimator.
// RUN: irsched-opt %s -p schedule | filecheck %s
// RUN: irsched-opt %s -p 'schedule{extra_memory_bytes=0}' | filecheck %s --check-prefix TIGHT

// Independent work moves between a start and its wait, and the plan is written as edges.
// That takes no memory here, so it happens under any cap.
// CHECK-LABEL: @overlap(
// CHECK: irs.all_reduce
// CHECK: "aten.mm.default"
// CHECK: %[[PLAN:[^ ]+]] = irs.control_deps() after(%y.t) {plan}
// CHECK: irs.wait(%sum) after(%[[PLAN]])
// TIGHT-LABEL: @overlap(
// TIGHT: irs.all_reduce
// TIGHT: "aten.mm.default"
// TIGHT: irs.wait
irs.graph @overlap(mut %g: f32[1024], %x: f32[64, 64]) {
  %sum, %sum.t = irs.all_reduce(mut %g, group = "0", ranks = 2, op = "sum") {cost_ns = 100000}
  %g.new, %wait.t = irs.wait(%sum)
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> f32[64, 64] {cost_ns = 100000}
  irs.return(%y)
}

// Work that the user put after the wait stays there.
// CHECK-LABEL: @ordered(
// CHECK: irs.wait
// CHECK: "aten.mm.default"
// TIGHT-LABEL: @ordered(
irs.graph @ordered(mut %g: f32[1024], %x: f32[64, 64]) {
  %sum, %sum.t = irs.all_reduce(mut %g, group = "0", ranks = 2, op = "sum") {cost_ns = 100000}
  %g.new, %wait.t = irs.wait(%sum)
  %order.t = irs.control_deps() after(%wait.t)
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> f32[64, 64] after(%order.t) {cost_ns = 100000}
  irs.return(%y)
}

// The second weight is fetched while the first is in use, unless there is no room for both.
// CHECK-LABEL: @prefetch(
// CHECK: irs.all_gather(mut %v,
// CHECK: irs.all_gather(mut %w,
// CHECK: "aten.addmm_.default"(mut %x,
// CHECK: irs.wait(%second)
// TIGHT-LABEL: @prefetch(
// TIGHT: irs.all_gather(mut %v,
// TIGHT: "aten.addmm_.default"(mut %x,
// TIGHT: irs.all_gather(mut %w,
irs.graph @prefetch(mut %x: f32[64, 64], %v.shard: f32[32, 64], %w.shard: f32[32, 64]) {
  %v = irs.empty -> f32[64, 64]
  %first, %first.t = irs.all_gather(mut %v, %v.shard, group = "0", ranks = 2) {cost_ns = 100000}
  %v.full, %first.done = irs.wait(%first)
  %y, %y.t = irs.call "aten.addmm_.default"(mut %x, %v.full, %v.full) {cost_ns = 100000}
  %w = irs.empty -> f32[64, 64]
  %second, %second.t = irs.all_gather(mut %w, %w.shard, group = "0", ranks = 2) follows(%first.t) {cost_ns = 100000}
  %w.full, %second.done = irs.wait(%second)
  %z, %z.t = irs.call "aten.addmm_.default"(mut %y, %w.full, %w.full) {cost_ns = 100000}
  irs.return()
}

// The matmul that covers a transfer starts with it, unless its result would then break the cap.
// CHECK-LABEL: @covered(
// CHECK: irs.all_reduce
// CHECK: "aten.mm.default"
// CHECK: "aten.sum.default"
// TIGHT-LABEL: @covered(
// TIGHT: irs.all_reduce
// TIGHT: "aten.sum.default"
// TIGHT: "aten.mm.default"
irs.graph @covered(mut %g: f32[1024], %x: f32[64, 64]) {
  %sum, %sum.t = irs.all_reduce(mut %g, group = "0", ranks = 2, op = "sum") {cost_ns = 300000}
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[64, 64] {cost_ns = 5000}
  %b, %b.t = irs.call "aten.sum.default"(%a) -> f32[] {cost_ns = 5000}
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> f32[64, 64] {cost_ns = 100000}
  %g.new, %wait.t = irs.wait(%sum)
  irs.return(%b, %y)
}
