// A program agrees with itself.
// RUN: irsched-check %s %s | filecheck %s --check-prefix SAME
// SAME: 2 ranks agree on 2 transfers, and cannot deadlock.

// A rank that takes the two groups in the other order can deadlock. The status is 1, and the error
// points at the Python lines that the collectives came from.
// RUN: sed 's/"tp"/"swap"/; s/"dp"/"tp"/; s/"swap"/"dp"/; s/model.py/other.py/' %s > %t.mlir
// RUN: sh -c 'irsched-check %s %t.mlir; echo "status $?"' 2>&1 | filecheck %s
// CHECK: .py:{{[34]}}:5: error: the ranks can deadlock:
// CHECK-DAG: rank 0's irs.all_reduce (%b.t) at model.py:4:5 waits behind its irs.all_reduce (%a.t) at model.py:3:5
// CHECK-DAG: rank 1's irs.all_reduce (%b.t) at other.py:4:5 waits behind its irs.all_reduce (%a.t) at other.py:3:5
// CHECK: status 1
irs.graph @two_groups(mut %x: f32[8], mut %y: f32[8]) {
  %a, %a.t = irs.all_reduce(mut %x, group = "tp", ranks = 2, op = "sum") loc("model.py":3:5)
  %b, %b.t = irs.all_reduce(mut %y, group = "dp", ranks = 2, op = "sum") follows(%a.t) loc("model.py":4:5)
  %x.new, %a.done = irs.wait(%a)
  %y.new, %b.done = irs.wait(%b)
  irs.return()
}
