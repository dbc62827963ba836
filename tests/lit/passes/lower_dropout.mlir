// RUN: irsched-opt %s -p 'lower-dropout{gpu_threads=1024}' | filecheck %s
// RUN: irsched-opt %s -p lower-dropout | filecheck %s --check-prefix UNKNOWN

// The generator moves as far as under torch's kernel: 8192 elements are two draws for each thread.
// CHECK-LABEL: @dense(
// CHECK: irs.call "irsched.philox_state"(2, {{.*}}effects = ["random"]
// CHECK: irs.kernel "dropout"
// CHECK: philox
// UNKNOWN-NOT: philox
irs.graph @dense(%x: f32[64, 128]) {
  %y, %mask, %t = irs.call "aten.native_dropout.default"(%x, 0.5, true) -> [f32[64, 128], i1[64, 128]] {effects = ["random"]}
  irs.return(%y, %mask)
}

// Torch deals an odd number of elements to its threads in another way.
// CHECK-LABEL: @odd(
// CHECK: aten.native_dropout.default
irs.graph @odd(%x: f32[7, 3]) {
  %y, %mask, %t = irs.call "aten.native_dropout.default"(%x, 0.5, true) -> [f32[7, 3], i1[7, 3]] {effects = ["random"]}
  irs.return(%y, %mask)
}
