// RUN: irsched-opt %s -p merge-matmuls | filecheck %s

// The narrow two read %x together. Copying the wide one would cost more than it saves.
// CHECK-LABEL: @shared(
// CHECK: "aten.mm.default"(%x, %q) -> bf16[16384, 4096]
// CHECK: "aten.mm.default"(%x, %joined{{.*}}) -> bf16[16384, 192]
// CHECK-NOT: aten.mm
irs.graph @shared(%x: bf16[16384, 8192], %q: bf16[8192, 4096], %k: bf16[8192, 128], %v: bf16[8192, 64]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %q) -> bf16[16384, 4096]
  %b, %b.t = irs.call "aten.mm.default"(%x, %k) -> bf16[16384, 128]
  %c, %c.t = irs.call "aten.mm.default"(%x, %v) -> bf16[16384, 64]
  irs.return(%a, %b, %c)
}

// A sum is written once, for any number of rows.
// CHECK-LABEL: @sum(
// CHECK: irs.empty -> bf16[s0, 128]
// CHECK: "aten.mm.default"(%joined{{.*}}, %joined{{.*}}) -> bf16[s0, 8192]
// CHECK-NOT: aten.addmm
irs.graph @sum(%k: bf16[s0, 64], %v: bf16[s0, 64], %w: bf16[64, 8192]) hints(s0 = 16384) {
  %a, %a.t = irs.call "aten.mm.default"(%k, %w) -> bf16[s0, 8192]
  %b, %b.t = irs.call "aten.addmm.out"(%a, %v, %w, out = mut %a)
  irs.return(%b)
}

// Not where one needs the other.
// CHECK-LABEL: @dependent(
// CHECK-NOT: joined
irs.graph @dependent(%x: bf16[8192, 8192], %w: bf16[8192, 64]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %w) -> bf16[8192, 64]
  %b, %b.t = irs.call "aten.mm.default"(%x, %a) -> bf16[8192, 64]
  irs.return(%b)
}

// Nor where the merged rows would not be aligned.
// CHECK-LABEL: @unaligned(
// CHECK-NOT: joined
irs.graph @unaligned(%x: bf16[16384, 8192], %k: bf16[8192, 64], %v: bf16[8192, 6]) {
  %a, %a.t = irs.call "aten.mm.default"(%x, %k) -> bf16[16384, 64]
  %b, %b.t = irs.call "aten.mm.default"(%x, %v) -> bf16[16384, 6]
  irs.return(%a, %b)
}
