// RUN: irsched-opt %s -p lower-to-kernels,elide-copies,lower-copies,fuse,pack-kernels | filecheck %s

// The members of a foreach op share one launch, whatever their sizes.
// CHECK-LABEL: @foreach(
// CHECK-NEXT: irs.kernel "add"(mut %a, %g, mut %b, %h) for i0 < 64 {
// CHECK: } for i0 < 100 {
irs.graph @foreach(mut %a: f32[64], mut %b: f32[100], %g: f32[64], %h: f32[100]) {
  %a.new, %a.t = irs.call "aten.add_.Tensor"(mut %a, %g)
  %b.new, %b.t = irs.call "aten.add_.Tensor"(mut %b, %h)
  irs.return()
}

// Each member is safe alone, but the second overwrites what the first reads.
// CHECK-LABEL: @touches_reads(
// CHECK-NEXT: irs.kernel "add"(mut %a, %b) for
// CHECK: irs.kernel "add"(mut %b, %h) after(%a.t) for
irs.graph @touches_reads(mut %a: f32[64], mut %b: f32[100], %h: f32[100]) {
  %g = irs.view %b -> f32[64] offset 1
  %a.new, %a.t = irs.call "aten.add_.Tensor"(mut %a, %g)
  %b.new, %b.t = irs.call "aten.add_.Tensor"(mut %b, %h) after(%a.t)
  irs.return()
}

// They may share a storage, if they keep to different parts of it.
// CHECK-LABEL: @other_part(
// CHECK-NEXT: irs.kernel "add"(mut %a, mut %b, %h) for i0 < 64 {
// CHECK: } for i0 < 100 {
irs.graph @other_part(mut %a: f32[64], mut %b: f32[164], %h: f32[100]) {
  %g = irs.view %b -> f32[64] offset 100
  %low = irs.view %b -> f32[100]
  %a.new, %a.t = irs.call "aten.add_.Tensor"(mut %a, %g)
  %b.new, %b.t = irs.call "aten.add_.Tensor"(mut %low, %h) after(%a.t)
  irs.return()
}

// Packing never reaches past a collective, so it cannot undo a schedule.
// CHECK-LABEL: @collective_between(
// CHECK-NEXT: irs.kernel "neg"(mut %a)
// CHECK: irs.send
// CHECK-NEXT: irs.kernel "neg"(mut %b)
irs.graph @collective_between(mut %a: f32[64], mut %b: f32[100], %x: f32[8]) {
  %a.new, %a.t = irs.call "aten.neg_.default"(mut %a)
  %send, %send.t = irs.send(%x, group = "0", ranks = 2, peer = 1)
  %b.new, %b.t = irs.call "aten.neg_.default"(mut %b)
  %wait.t = irs.wait(%send)
  irs.return()
}
