// RUN: irsched-opt %s -p lower-copies | filecheck %s

// A copy becomes a kernel, which can then fuse.
// CHECK-LABEL: @column(
// CHECK-NEXT: irs.kernel "copy"(%y, mut %x) for i0 < 4 {
// CHECK-NEXT: v0 = load f32 %y[i0]
// CHECK-NEXT: store %x[8*i0 + 3] = v0
irs.graph @column(mut %x: f32[4, 8], %y: f32[4]) {
  %column = irs.view %x -> f32[4] strides [8] offset 3
  %x.new, %t = irs.mutate(mut %column, %y)
  irs.return()
}

// Kernels do not run on the host.
// CHECK-LABEL: @host(
// CHECK-NEXT: irs.mutate
irs.graph @host(mut %x: f32[4] on "cpu", %y: f32[4] on "cpu") {
  %x.new, %t = irs.mutate(mut %x, %y)
  irs.return()
}
