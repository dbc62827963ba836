// RUN: irsched-opt %s -p 'estimate-costs,reuse-gathers' | filecheck %s
// RUN: irsched-opt %s -p 'estimate-costs,reuse-gathers{extra_memory_bytes=0}' | filecheck %s --check-prefix TIGHT

// The weight is kept through the step in between, unless there is no room for it.
// The third gather is of a shard that has changed.
// CHECK: %one, %one.t = irs.all_gather
// CHECK-NOT: %two
// CHECK: %three, %three.t = irs.all_gather({{.*}}) follows(%one.t)
// TIGHT-COUNT-3: irs.all_gather
irs.graph @twice(mut %shard: bf16[1024, 8192]) {
  %first = irs.empty -> bf16[8192, 8192]
  %one, %one.t = irs.all_gather(mut %first, %shard, group = "0", ranks = 8)
  %u, %u.t = irs.wait(%one)
  %a, %a.t = irs.call "demo.use.default"(%u) -> f32[1]
  %big, %big.t = irs.call "demo.grow.default"(%a) -> f32[8192, 8192]
  %b, %b.t = irs.call "demo.use.default"(%big) -> f32[1]
  %second = irs.empty -> bf16[8192, 8192]
  %two, %two.t = irs.all_gather(mut %second, %shard, group = "0", ranks = 8) follows(%one.t)
  %v, %v.t = irs.wait(%two)
  %c, %c.t = irs.call "demo.use.default"(%v, %b) -> f32[1]
  %new, %new.t = irs.call "aten.neg_.default"(mut %shard) after(%u.t, %v.t)
  %third = irs.empty -> bf16[8192, 8192]
  %three, %three.t = irs.all_gather(mut %third, %new, group = "0", ranks = 8) follows(%two.t)
  %w, %w.t = irs.wait(%three)
  %d, %d.t = irs.call "demo.use.default"(%w, %c) -> f32[1]
  irs.return(%d)
}
