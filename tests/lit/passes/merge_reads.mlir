// RUN: irsched-opt %s -p merge-reads | filecheck %s

// Each read stalls the host, so those of one tensor become one. What followed either follows it.
// CHECK-LABEL: @to_list(
// CHECK: %[[A:[^ ,]+]], %[[B:[^ ,]+]], %[[READ:[^ ]+]] = irs.item(%first, %second) -> {{.*}}int<u0>, int<u1>
// CHECK-NOT: irs.item
// CHECK: "aten.zero_.default"(mut %counts) after(%[[READ]])
// CHECK: irs.return(%[[A]], %[[B]])
irs.graph @to_list(mut %counts: i64[2]) {
  %first = irs.view %counts -> i64[]
  %a, %a.t = irs.item(%first) -> int<u0>
  %second = irs.view %counts -> i64[] offset 1
  %b, %b.t = irs.item(%second) -> int<u1>
  %zeros, %zero.t = irs.call "aten.zero_.default"(mut %counts) after(%a.t, %b.t)
  irs.return(%a, %b)
}

// Reads on either side of a write see different versions.
// CHECK-LABEL: @across_a_write(
// CHECK: irs.item(%count)
// CHECK: irs.item(%more)
irs.graph @across_a_write(mut %count: i64[]) {
  %a, %a.t = irs.item(%count) -> int<u0>
  %more, %add.t = irs.call "aten.add_.Scalar"(mut %count, 1) after(%a.t)
  %b, %b.t = irs.item(%more) -> int<u1>
  irs.return(%a, %b)
}

// Here the first number says where the second is.
// CHECK-LABEL: @dependent(
// CHECK: irs.item(%first)
// CHECK: irs.item(%second)
irs.graph @dependent(%counts: i64[8]) {
  %first = irs.view %counts -> i64[]
  %a, %a.t = irs.item(%first) -> int<u0>
  %second = irs.view %counts -> i64[] offset u0
  %b, %b.t = irs.item(%second) -> int<u1>
  irs.return(%b)
}

// A read that was told to wait keeps its edge.
// CHECK-LABEL: @ordered(
// CHECK: irs.item(%count)
// CHECK: irs.item(%count) -> int<u1> after(%later)
irs.graph @ordered(%count: i64[]) {
  %a, %a.t = irs.item(%count) -> int<u0>
  %later = irs.control_deps() after(%a.t)
  %b, %b.t = irs.item(%count) -> int<u1> after(%later)
  irs.return(%a, %b)
}
