// Each flag of irsched-opt. Its errors and files are tested in test_opt_command.py.

// RUN: irsched-opt %s --emit generic | filecheck %s --check-prefix GENERIC
// GENERIC: "irs.call"(%x) <{arguments = #irs.arguments<(operand 0) -> true>, target = "aten.sin.default"}>

// RUN: irsched-opt %s --passes lower-to-kernels --emit python --output %t.py
// RUN: filecheck %s --check-prefix PYTHON < %t.py
// PYTHON: @triton.jit
// PYTHON-NEXT: def sin_kernel(
// PYTHON: def run(args):
// PYTHON: sin_kernel({{.*}}) # model.py:3:5

// RUN: irsched-opt %s -p estimate-costs --emit schedule | filecheck %s --check-prefix SCHEDULE
// SCHEDULE: call aten.sin.default model.py:3:5
// SCHEDULE: start all_reduce
// SCHEDULE: wait for all_reduce, {{.*}} exposed

// RUN: irsched-opt %s -p lower-to-kernels,elide-copies --emit report | filecheck %s --check-prefix REPORT
// REPORT: 1 kernels, 1 copies, 1 collectives
// REPORT: model.py:4:5: the copy stays

// RUN: irsched-opt -p lower-to-kernels,lower-copies --print-between-passes --time-passes < %s > %t.out 2> %t.err
// RUN: filecheck %s --check-prefix BETWEEN < %t.out
// BETWEEN: IR after lower-to-kernels
// BETWEEN: irs.mutate
// BETWEEN: IR after lower-copies
// BETWEEN: irs.kernel "copy"
// BETWEEN-NOT: irs.graph
// RUN: filecheck %s --check-prefix TIMES < %t.err
// TIMES: ms (parse)
// TIMES: ms lower-to-kernels
// TIMES: ms lower-copies

// RUN: irsched-opt --list-passes | filecheck %s --check-prefix LIST
// LIST: default {{.*}},fuse,
// LIST: shuffle Pick a random legal order.
// LIST-NEXT: seed=0

irs.graph @f(%x: f32[8]) {
  %y, %y.t = irs.call "aten.sin.default"(%x) -> f32[8] loc("model.py":3:5)
  %buffer = irs.empty -> f32[8]
  %copy, %copy.t = irs.mutate(mut %buffer, %x) loc("model.py":4:5)
  %sum, %sum.t = irs.all_reduce(mut %copy, group = "0", ranks = 2, op = "sum")
  %z, %z.t = irs.wait(%sum)
  irs.return(%y, %z)
}
