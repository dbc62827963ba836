// The six rules. An error names both ops, their lines and the edge that is missing.
// RUN: irsched-opt %s --split-input-file --verify-diagnostics | filecheck %s

// Rule 1: a version has one overwriter, even if two would write different views of it.
irs.graph @two_overwriters(mut %x: f32[8]) {
  %low = irs.view %x -> f32[4]
  %high = irs.view %x -> f32[4] offset 4
  %a, %a.t = irs.call "aten.zero_.default"(mut %low) loc("model.py":3:5)
  %b, %b.t = irs.call "aten.neg_.default"(mut %high) after(%a.t) loc("model.py":4:5)
  irs.return()
}
// CHECK: model.py:4:5: error: irs.call "aten.neg_.default" (%b.t) overwrites %x,
// CHECK-SAME: which irs.call "aten.zero_.default" (%a.t) at model.py:3:5 overwrites too

// -----

// Rule 1: a free counts as an overwriter.
irs.graph @write_and_free() {
  %x = irs.empty -> f32[8]
  %a, %a.t = irs.call "aten.zero_.default"(mut %x) loc("model.py":3:5)
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.free (%free.t) overwrites %x, which irs.call "aten.zero_.default" (%a.t) at model.py:3:5 overwrites too
  %free.t = irs.free(mut %x) after(%a.t)
  irs.return()
}

// -----

// Rule 2: the overwriter lists every reader, of any view.
irs.graph @write_after_read(mut %x: f32[8]) {
  %low = irs.view %x -> f32[4]
  %sum, %sum.t = irs.call "aten.sum.default"(%low) -> f32[] loc("model.py":3:5)
  %x.new, %zero.t = irs.call "aten.zero_.default"(mut %x) loc("model.py":4:5)
  irs.return(%sum)
}
// CHECK: model.py:4:5: error: irs.call "aten.zero_.default" (%zero.t) overwrites %x,
// CHECK-SAME: which irs.call "aten.sum.default" (%sum.t) at model.py:3:5 reads: the edge after(%sum.t) is missing

// -----

// Rule 2: an edge that data implies is still needed, since fusion may remove the implication.
// An op without a location is placed by its line in this file.
irs.graph @implied_edge(mut %x: f32[8]) {
  %y, %y.t = irs.call "aten.flip.default"(%x, [0]) -> f32[8]
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.mutate (%copy.t) overwrites %x, which irs.call "aten.flip.default" (%y.t) at {{.*}}.mlir:[[# @LINE - 1]]:3 reads: the edge after(%y.t) is missing
  %x.new, %copy.t = irs.mutate(mut %x, %y)
  irs.return()
}

// -----

// Rule 3: a collective reads until its wait, so its own token is not enough.
irs.graph @write_in_flight(mut %x: f32[8]) {
  %send, %send.t = irs.send(%x, group = "0", ranks = 2, peer = 1) loc("model.py":3:5)
  %x.new, %zero.t = irs.call "aten.zero_.default"(mut %x) after(%send.t) loc("model.py":4:5)
  %wait.t = irs.wait(%send) loc("model.py":5:5)
  irs.return()
}
// CHECK: model.py:4:5: error: irs.call "aten.zero_.default" (%zero.t) overwrites %x,
// CHECK-SAME: which irs.send (%send.t) at model.py:3:5 reads until irs.wait (%wait.t) at model.py:5:5:
// CHECK-SAME: the edge after(%wait.t) is missing

// -----

// With the wait's token, the same program is right.
// CHECK: irs.graph @write_after_wait
irs.graph @write_after_wait(mut %x: f32[8]) {
  %send, %send.t = irs.send(%x, group = "0", ranks = 2, peer = 1)
  %wait.t = irs.wait(%send)
  %x.new, %zero.t = irs.call "aten.zero_.default"(mut %x) after(%wait.t)
  irs.return()
}

// -----

// Rule 4: a future has a wait,
irs.graph @no_wait(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_reduce (%sum.t) is never waited for
  %sum, %sum.t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "sum")
  irs.return()
}

// -----

// and only one.
irs.graph @two_waits(mut %x: f32[8]) {
  %sum, %sum.t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "sum") loc("model.py":3:5)
  %a, %a.t = irs.wait(%sum) loc("model.py":4:5)
  %b, %b.t = irs.wait(%sum) loc("model.py":5:5)
  irs.return()
}
// CHECK: model.py:5:5: error: irs.wait (%b.t) waits for irs.all_reduce (%sum.t) at model.py:3:5,
// CHECK-SAME: as irs.wait (%a.t) at model.py:4:5 does

// -----

// Rule 5: only inputs marked `mut` are writable,
irs.graph @read_only(%x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "aten.zero_.default" (%t) overwrites %x, which is not a mut input
  %x.new, %t = irs.call "aten.zero_.default"(mut %x)
  irs.return()
}

// -----

// constants never are,
irs.graph @constant() {
  %c = irs.constant [1.0] -> f32[1]
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "aten.zero_.default" (%t) overwrites %c, which is a constant
  %c.new, %t = irs.call "aten.zero_.default"(mut %c)
  irs.return()
}

// -----

// and no input may be freed.
irs.graph @free_input(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.free (%t) overwrites %x, which is not the graph's to free
  %t = irs.free(mut %x)
  irs.return()
}

// -----

// Rule 5: what is overwritten does not overlap itself.
irs.graph @sliding_windows(mut %x: f32[8]) {
  %windows = irs.view %x -> f32[7, 2] strides [1, 1]
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "aten.neg_.default" (%t) overwrites f32[7, 2] strides [1, 1], whose elements may overlap
  %x.new, %t = irs.call "aten.neg_.default"(mut %windows)
  irs.return()
}

// -----

// Rule 5: the old version is gone, so it cannot be returned.
irs.graph @old_version(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "aten.zero_.default" (%t) overwrites %x, whose old version irs.return returns
  %x.new, %t = irs.call "aten.zero_.default"(mut %x)
  irs.return(%x)
}

// -----

// Rule 6: collectives form one chain, even in different groups.
irs.graph @two_chains(mut %x: f32[8], mut %y: f32[8]) {
  %a, %a.t = irs.all_reduce(mut %x, group = "tp", ranks = 2, op = "sum") loc("model.py":3:5)
  %b, %b.t = irs.all_reduce(mut %y, group = "dp", ranks = 2, op = "sum") loc("model.py":4:5)
  %x.new, %x.t = irs.wait(%a)
  %y.new, %y.t = irs.wait(%b)
  irs.return()
}
// CHECK: model.py:4:5: error: irs.all_reduce (%b.t) is not chained to the collective op before it,
// CHECK-SAME: irs.all_reduce (%a.t) at model.py:3:5: the edge follows(%a.t) is missing

// -----

// Rule 6: so do random calls.
irs.graph @random() {
  %a, %a.t = irs.call "aten.rand.default"([4]) -> f32[4] {effects = ["random"]} loc("model.py":3:5)
  %b, %b.t = irs.call "aten.randn.default"([4]) -> f32[4] {effects = ["random"]} loc("model.py":4:5)
  irs.return(%a, %b)
}
// CHECK: model.py:4:5: error: irs.call "aten.randn.default" (%b.t) is not chained to the random op before it,
// CHECK-SAME: irs.call "aten.rand.default" (%a.t) at model.py:3:5: the edge follows(%a.t) is missing

// -----

// A token is defined before its use, so there is no cycle.
irs.graph @cycle() {
  %a.t = irs.control_deps() after(%b.t) loc("model.py":3:5)
  %b.t = irs.control_deps() after(%a.t) loc("model.py":4:5)
  irs.return()
}
// CHECK: model.py:3:5: error: irs.control_deps (%a.t) uses %b.t before it is defined by irs.control_deps (%b.t) at model.py:4:5
