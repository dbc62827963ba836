// Each graph computes from %x and writes the result back. It takes one kernel and no buffer
// wherever that is free of races.
// RUN: irsched-opt %s -p lower-to-kernels,elide-copies,lower-copies,fuse,irs-dce | filecheck %s

// Updates at the same index fuse.
// CHECK-LABEL: @same_index(
// CHECK-NEXT: irs.kernel "mul+add"(mut %x)
// CHECK-NOT: irs.kernel
irs.graph @same_index(mut %x: f32[100000]) {
  %a, %a.t = irs.call "aten.mul_.Tensor"(mut %x, 2)
  %b, %b.t = irs.call "aten.add_.Tensor"(mut %a, 1)
  irs.return()
}

// So does a read of a disjoint slice.
// CHECK-LABEL: @disjoint(
// CHECK-NEXT: irs.kernel "sin"(mut %x)
// CHECK-NOT: irs.kernel
irs.graph @disjoint(mut %x: f32[100000]) {
  %low = irs.view %x -> f32[50000]
  %high = irs.view %x -> f32[50000] offset 50000
  %y, %y.t = irs.call "aten.sin.default"(%high) -> f32[50000]
  %x.new, %t = irs.mutate(mut %low, %y) after(%y.t)
  irs.return()
}

// One element closer, the slices overlap. Remarks say why the copy stays and is not fused.
// CHECK-LABEL: @shifted(
// CHECK: irs.kernel "sin"(%x, mut %y)
// CHECK: irs.kernel "copy"({{.*}}, mut %x) after(%y.t)
// CHECK-SAME: the copy stays: {{.*}} at model.py:3:5 would race
// CHECK-SAME: not fused with {{.*}} at model.py:3:5: the kernel would race, as it loads what another iteration stores
irs.graph @shifted(mut %x: f32[100000]) {
  %low = irs.view %x -> f32[50000]
  %high = irs.view %x -> f32[50000] offset 49999
  %y, %y.t = irs.call "aten.sin.default"(%high) -> f32[50000] loc("model.py":3:5)
  %x.new, %t = irs.mutate(mut %low, %y) after(%y.t)
  irs.return()
}

// A shift within short rows fuses, since one program can hold a row.
// CHECK-LABEL: @short_rows(
// CHECK-NEXT: irs.kernel "sin"(mut %x)
// CHECK-NOT: irs.kernel
irs.graph @short_rows(mut %x: f32[100000, 4]) {
  %low = irs.view %x -> f32[100000, 3] strides [4, 1]
  %high = irs.view %x -> f32[100000, 3] strides [4, 1] offset 1
  %y, %y.t = irs.call "aten.sin.default"(%high) -> f32[100000, 3]
  %x.new, %t = irs.mutate(mut %low, %y) after(%y.t)
  irs.return()
}

// A flip exchanges pairs, so one iteration can do both.
// CHECK-LABEL: @flipped(
// CHECK-NEXT: irs.kernel "flip"(mut %x)
// CHECK-NOT: irs.kernel
irs.graph @flipped(mut %x: f32[100000]) {
  %y, %y.t = irs.call "aten.flip.default"(%x, [0]) -> f32[100000]
  %x.new, %t = irs.mutate(mut %x, %y) after(%y.t)
  irs.return()
}

// So does the transpose of a square,
// CHECK-LABEL: @square(
// CHECK-NEXT: irs.kernel "add"(mut %x)
// CHECK-NOT: irs.kernel
irs.graph @square(mut %x: f32[512, 512]) {
  %xt = irs.view %x -> f32[512, 512] strides [1, 512]
  %y, %y.t = irs.call "aten.add.Tensor"(%x, %xt) -> f32[512, 512]
  %x.new, %t = irs.mutate(mut %x, %y) after(%y.t)
  irs.return()
}

// but the cycles of an oblong are long.
// CHECK-LABEL: @oblong(
// CHECK: irs.kernel "sin"({{.*}}, mut %y)
// CHECK: irs.kernel "copy"({{.*}}, mut %x) after(%y.t)
// CHECK-SAME: the kernel would race, as it loads what another iteration stores
irs.graph @oblong(mut %x: f32[512, 384]) {
  %xt = irs.view %x -> f32[512, 384] strides [1, 512]
  %y, %y.t = irs.call "aten.sin.default"(%xt) -> f32[512, 384]
  %x.new, %t = irs.mutate(mut %x, %y) after(%y.t)
  irs.return()
}

// Every iteration reads the first element, which one of them overwrites.
// CHECK-LABEL: @broadcast(
// CHECK: irs.kernel "sub"({{.*}}, mut %y)
// CHECK: irs.kernel "copy"({{.*}}, mut %x) after(%y.t)
// CHECK-SAME: the kernel would race, as it loads what another iteration stores
irs.graph @broadcast(mut %x: f32[100000]) {
  %first = irs.view %x -> f32[]
  %y, %y.t = irs.call "aten.sub.Tensor"(%x, %first) -> f32[100000]
  %x.new, %t = irs.mutate(mut %x, %y) after(%y.t)
  irs.return()
}

// A gather may read anywhere.
// CHECK-LABEL: @indirect(
// CHECK: irs.kernel "index_select"({{.*}}, mut %y)
// CHECK: irs.kernel "copy"({{.*}}, mut %x) after(%y.t)
// CHECK-SAME: the kernel would race, as it loads what another iteration stores
irs.graph @indirect(mut %x: f32[100000], %at: i64[100000]) {
  %y, %y.t = irs.call "aten.index_select.default"(%x, 0, %at) -> f32[100000]
  %x.new, %t = irs.mutate(mut %x, %y) after(%y.t)
  irs.return()
}

// A new row of a cache is computed where it belongs. Nothing of the cache's size is allocated.
// CHECK-LABEL: @kv_cache(
// CHECK-NEXT: irs.kernel "mul+index_put"(%at, %k, mut %cache) for i0 < 4, i1 < 8 {
// CHECK-NOT: irs.empty
// CHECK-NOT: irs.kernel
irs.graph @kv_cache(mut %cache: f32[4, 1024, 8], %at: i64[1], %k: f32[4, 1, 8]) {
  %row, %row.t = irs.call "aten.mul.Tensor"(%k, 2) -> f32[4, 1, 8]
  %cache.new, %t = irs.call "aten.index_put_.default"(mut %cache, [none, %at], %row)
  irs.return()
}
