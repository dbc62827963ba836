// RUN: irsched-opt %s -p 'add-control-deps{order=start,mm_1,wait}' --split-input-file --verify-diagnostics | filecheck %s

// Edges join operations, not buffers: this is no cycle, though the wait yields the start's storage.
// CHECK: irs.all_reduce
// CHECK: %[[STARTED:[^ ]+]] = irs.control_deps() after(%start.t)
// CHECK: "aten.mm.default"(%y, %y) -> f32[8, 8] after(%[[STARTED]])
// CHECK: %[[DONE:[^ ]+]] = irs.control_deps() after(%second.t)
// CHECK: irs.wait(%start) after(%[[DONE]])
irs.graph @overlap(mut %x: f32[8, 8], %y: f32[8, 8]) {
  %start, %start.t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "sum")
  %wait, %wait.t = irs.wait(%start)
  %mm, %first.t = irs.call "aten.mm.default"(%wait, %y) -> f32[8, 8]
  %mm_1, %second.t = irs.call "aten.mm.default"(%y, %y) -> f32[8, 8]
  irs.return(%mm, %mm_1)
}

// -----

// Here the second matmul needs the wait, by way of the first. The error prints the cycle.
// CHECK: model.py:4:5: error: this order is a cycle:
// CHECK-NEXT: irs.wait (%wait.t) at model.py:4:5
// CHECK-NEXT: then irs.call "aten.mm.default" (%first.t) at model.py:5:5
// CHECK-NEXT: then irs.call "aten.mm.default" (%second.t) at model.py:6:5
// CHECK-NEXT: then irs.wait (%wait.t) at model.py:4:5
irs.graph @cycle(mut %x: f32[8, 8], %y: f32[8, 8]) {
  %start, %start.t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "sum") loc("model.py":3:5)
  %wait, %wait.t = irs.wait(%start) loc("model.py":4:5)
  %mm, %first.t = irs.call "aten.mm.default"(%wait, %y) -> f32[8, 8] loc("model.py":5:5)
  %mm_1, %second.t = irs.call "aten.mm.default"(%mm, %y) -> f32[8, 8] loc("model.py":6:5)
  irs.return(%mm_1)
}

// -----

// CHECK: error: no step gives %start. Did you mean starts?
irs.graph @misspelt() {
  %starts = irs.control_deps()
  irs.return()
}
