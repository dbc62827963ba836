// What users order stays in order through the whole pipeline, whose output can be compiled again.
// RUN: irsched-opt %s -p default -o %t && filecheck %s < %t
// RUN: irsched-opt %t -p default | filecheck %s
// RUN: irsched-opt %s -p default --emit python | filecheck %s --check-prefix PYTHON

// The plan is all_gather, mm, wait, twice over. Only its edges keep the second gather back.
// CHECK-LABEL: @plan(
// CHECK: irs.all_gather(mut {{[^,]+}}, %v,
// CHECK: irs.call "aten.mm.default"(%x, %x)
// CHECK: irs.wait(%first)
// CHECK: irs.all_gather(mut {{[^,]+}}, %w,
// CHECK: irs.call "aten.mm.default"(%y, %y)
// CHECK: irs.wait(%second)
// PYTHON: def run(args):
// PYTHON: [[FIRST:[a-z_0-9]+]] = c10d.all_gather({{.*}}[v])
// PYTHON: mm(x, x)
// PYTHON: [[FIRST]].wait()
// PYTHON: [[SECOND:[a-z_0-9]+]] = c10d.all_gather({{.*}}[w])
// PYTHON: mm(y, y)
// PYTHON: [[SECOND]].wait()
irs.graph @plan(%v: f32[32, 64], %w: f32[32, 64], %x: f32[64, 64], %y: f32[64, 64]) {
  %v.all = irs.empty -> f32[64, 64]
  %first, %first.t = irs.all_gather(mut %v.all, %v, group = "0", ranks = 2)
  %one = irs.control_deps() after(%first.t)
  %a, %a.t = irs.call "aten.mm.default"(%x, %x) -> f32[64, 64] after(%one)
  %two = irs.control_deps() after(%a.t)
  %v.full, %first.done = irs.wait(%first) after(%two)
  %three = irs.control_deps() after(%first.done)
  %w.all = irs.empty -> f32[64, 64]
  %second, %second.t = irs.all_gather(mut %w.all, %w, group = "0", ranks = 2) follows(%first.t) after(%three)
  %four = irs.control_deps() after(%second.t)
  %b, %b.t = irs.call "aten.mm.default"(%y, %y) -> f32[64, 64] after(%four)
  %five = irs.control_deps() after(%b.t)
  %w.full, %second.done = irs.wait(%second) after(%five)
  irs.return(%v.full, %w.full, %a, %b)
}

// A layer: kernels, a call, a collective and frees.
// CHECK-LABEL: @layer(
// CHECK: irs.kernel
// CHECK: irs.call "aten.mm.
// CHECK: irs.all_reduce
// CHECK: irs.wait
// CHECK: irs.kernel "add"
irs.graph @layer(mut %x: bf16[s0, 64], %w: bf16[64, 64]) hints(s0 = 128) {
  %p, %p.t = irs.call "aten._softmax.default"(%x, -1, false) -> bf16[s0, 64]
  %h, %h.t = irs.call "aten.mm.default"(%p, %w) -> bf16[s0, 64]
  %sum, %sum.t = irs.all_reduce(mut %h, group = "0", ranks = 2, op = "sum")
  %y, %y.t = irs.wait(%sum)
  %x.new, %add.t = irs.call "aten.add_.Tensor"(mut %x, %y) after(%p.t)
  irs.return()
}
