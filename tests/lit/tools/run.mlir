// Two ranks each double their input in place, add up the doubles, and gather the inputs' new values.
// RUN: irsched-run %s --ranks 2 --input 'x@0=[1, 2]' --input 'x@1=[10, 20]' | filecheck %s

// CHECK: rank 0: result 0 = [22, 44]
// CHECK-NEXT: rank 0: result 1 = [2, 4, 20, 40]
// CHECK-NEXT: rank 0: %x = [2, 4]
// CHECK-NEXT: rank 1: result 0 = [22, 44]
// CHECK-NEXT: rank 1: result 1 = [2, 4, 20, 40]
// CHECK-NEXT: rank 1: %x = [20, 40]
irs.graph @sum_of_doubles(mut %x: f32[s0]) {
  %double, %double.t = irs.call "aten.mul_.Scalar"(mut %x, 2)
  %buffer = irs.empty -> f32[s0]
  %copy, %copy.t = irs.mutate(mut %buffer, %double)
  %sum, %sum.t = irs.all_reduce(mut %copy, group = "0", ranks = 2, op = "sum")
  %both = irs.empty -> f32[2*s0]
  %gather, %gather.t = irs.all_gather(mut %both, %double, group = "tp", ranks = 2) follows(%sum.t)
  %total, %summed.t = irs.wait(%sum)
  %gathered, %gathered.t = irs.wait(%gather)
  irs.return(%total, %gathered)
}
