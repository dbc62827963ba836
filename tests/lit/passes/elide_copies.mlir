// RUN: irsched-opt %s -p lower-to-kernels,elide-copies | filecheck %s

// The importer copies what an all_reduce is given. A temporary needs no copy.
// CHECK-LABEL: @reduce_temporary(
// CHECK-NEXT: irs.call "aten.mm.default"
// CHECK-NEXT: irs.all_reduce(mut %y,
// CHECK-NEXT: irs.wait
// CHECK-NEXT: irs.return
irs.graph @reduce_temporary(%x: f32[8, 8]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> f32[8, 8]
  %buffer = irs.empty -> f32[8, 8]
  %copy, %copy.t = irs.mutate(mut %buffer, %y)
  %sum, %sum.t = irs.all_reduce(mut %copy, group = "0", ranks = 2, op = "sum")
  %z, %z.t = irs.wait(%sum)
  irs.return(%z)
}

// An input that lives on needs exactly one, and a remark says why.
// CHECK-LABEL: @reduce_input(
// CHECK-NEXT: irs.empty
// CHECK-NEXT: irs.mutate(mut %buffer, %x) {remarks = ["the copy stays: {{.*}}belongs to the caller"]}
// CHECK-NEXT: irs.all_reduce(mut %copy,
// CHECK-NEXT: irs.wait
// CHECK-NEXT: irs.return
irs.graph @reduce_input(%x: f32[8, 8]) {
  %buffer = irs.empty -> f32[8, 8]
  %copy, %copy.t = irs.mutate(mut %buffer, %x)
  %sum, %sum.t = irs.all_reduce(mut %copy, group = "0", ranks = 2, op = "sum")
  %z, %z.t = irs.wait(%sum)
  irs.return(%z)
}

// A functional update copies the cache out and back. Neither copy, nor their buffer, is left.
// CHECK-LABEL: @kv_cache(
// CHECK-NOT: irs.empty
// CHECK-NOT: irs.mutate
// CHECK: irs.kernel "index_put"
// CHECK: store %cache[
// CHECK-NOT: irs.mutate
irs.graph @kv_cache(mut %cache: f32[4, 1024, 8], %at: i64[1], %k: f32[4, 1, 8]) {
  %new = irs.empty -> f32[4, 1024, 8]
  %old, %out.t = irs.mutate(mut %new, %cache)
  %put, %put.t = irs.call "aten.index_put_.default"(mut %old, [none, %at], %k)
  %cache.new, %back.t = irs.mutate(mut %cache, %put) after(%out.t)
  irs.return()
}

// If one step needs both the old cache and the new, there must be two.
// CHECK-LABEL: @kv_cache_compared(
// CHECK: irs.empty -> f32[4, 1024, 8]
// CHECK: irs.mutate(mut %cache, {{.*}}the copy stays: irs.call \"demo.compare.default\"{{.*}} needs the old value
irs.graph @kv_cache_compared(mut %cache: f32[4, 1024, 8], %at: i64[1], %k: f32[4, 1, 8]) {
  %new = irs.empty -> f32[4, 1024, 8]
  %old, %out.t = irs.mutate(mut %new, %cache)
  %put, %put.t = irs.call "aten.index_put_.default"(mut %old, [none, %at], %k)
  %same, %same.t = irs.call "demo.compare.default"(%cache, %put) -> i1[]
  %cache.new, %back.t = irs.mutate(mut %cache, %put) after(%out.t, %same.t)
  irs.return(%same)
}

// A matmul writes straight into the slice that it is copied to.
// CHECK-LABEL: @into_slice(
// CHECK-NEXT: %[[ROWS:[^ ]+]] = irs.view %out -> f32[8, 8] offset 64
// CHECK-NEXT: irs.call "aten.mm.out"(%x, %x, out = mut %[[ROWS]])
// CHECK-NEXT: irs.return
irs.graph @into_slice(mut %out: f32[16, 8], %x: f32[8, 8]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> f32[8, 8]
  %rows = irs.view %out -> f32[8, 8] offset 64
  %out.new, %t = irs.mutate(mut %rows, %y)
  irs.return()
}

// It does not if it reads that slice.
// CHECK-LABEL: @into_own_operand(
// CHECK: irs.mutate(mut %x, {{.*}}the copy stays
irs.graph @into_own_operand(mut %x: f32[8, 8]) {
  %y, %y.t = irs.call "aten.mm.default"(%x, %x) -> f32[8, 8]
  %x.new, %t = irs.mutate(mut %x, %y) after(%y.t)
  irs.return()
}

// A kernel takes a number from the host by value, so that cannot be part of a larger buffer.
// CHECK-LABEL: @host_number(
// CHECK: irs.mutate
// CHECK-SAME: takes only single numbers from the host
irs.graph @host_number(%x: f32[5], %p: f32[4] on "cpu") {
  %e = irs.empty -> f32[] on "cpu"
  %v = irs.view %p -> f32[] offset 2 on "cpu"
  %c, %c.t = irs.mutate(mut %e, %v)
  %y, %y.t = irs.call "aten.mul.Tensor"(%x, %c) -> f32[5]
  irs.return(%y)
}
