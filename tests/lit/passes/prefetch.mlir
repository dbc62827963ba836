// RUN: irsched-opt %s -p 'estimate-costs,prefetch' | filecheck %s
// RUN: irsched-opt %s -p 'estimate-costs,prefetch{extra_memory_bytes=0}' | filecheck %s --check-prefix TIGHT

// The gather of a weight overtakes the sum of a gradient, unless there is no room for it.
// CHECK: %gather, %gather.t = irs.all_gather
// CHECK: irs.all_reduce({{.*}}) follows(%gather.t)
// TIGHT: irs.all_gather({{.*}}) follows(%sum.t)
irs.graph @backward(%x: bf16[4096, 4096], %shard: bf16[1024, 8192]) {
  %g, %g.t = irs.call "aten.mm.default"(%x, %x) -> bf16[4096, 4096]
  %sum, %sum.t = irs.all_reduce(mut %g, group = "0", ranks = 8, op = "sum")
  %grad, %grad.t = irs.wait(%sum)
  %all = irs.empty -> bf16[8192, 8192]
  %gather, %gather.t = irs.all_gather(mut %all, %shard, group = "0", ranks = 8) follows(%sum.t)
  %w, %w.t = irs.wait(%gather)
  irs.return(%grad, %w)
}
