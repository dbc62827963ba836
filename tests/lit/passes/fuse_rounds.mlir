// "write" overwrites what "read" reads. In the first round that edge joins no candidates: "read"
// merges with "save", and only then is the result a producer that "write" might merge with.
// RUN: irsched-opt %s -p 'fuse{rounds=1}' | filecheck %s --check-prefix ONCE
// RUN: irsched-opt %s -p fuse | filecheck %s

// The read is at the index that is written, so the second round merges all three.
// ONCE-LABEL: @same_index(
// ONCE: %[[READ:[a-z.]+]] = irs.kernel "save+read"
// ONCE: irs.kernel "write"({{.*}}) after(%[[READ]])
// CHECK-LABEL: @same_index(
// CHECK-NEXT: irs.kernel "save+read+write"
// CHECK-NOT: irs.kernel
irs.graph @same_index(mut %x: f32[100001], mut %w: f32[100000]) {
  %a = irs.empty -> f32[100000]
  %a.new, %save.t = irs.kernel "save"(%w, mut %a) for i0 < 100000 {
    v0 = load f32 %w[i0]
    v1 = sin v0
    store %a[i0] = v1
  }
  %w.new, %read.t = irs.kernel "read"(mut %w, %x) after(%save.t) for i0 < 100000 {
    v0 = load f32 %w[i0]
    v1 = load f32 %x[i0]
    v2 = add v0, v1
    store %w[i0] = v2
  }
  %x.new, %write.t = irs.kernel "write"(%a.new, mut %x) after(%read.t) for i0 < 100000 {
    v0 = load f32 %a.new[i0]
    store %x[i0] = v0
  }
  irs.return()
}

// The read is of a neighbour. The first round goes as before, and the second must refuse.
// ONCE-LABEL: @shifted(
// ONCE: %[[READ:[a-z.]+]] = irs.kernel "save+read"
// ONCE: irs.kernel "write"({{.*}}) after(%[[READ]])
// CHECK-LABEL: @shifted(
// CHECK: %[[READ:[a-z.]+]] = irs.kernel "save+read"
// CHECK: irs.kernel "write"({{.*}}) after(%[[READ]]) {{.*}}the kernel would race
irs.graph @shifted(mut %x: f32[100001], mut %w: f32[100000]) {
  %a = irs.empty -> f32[100000]
  %a.new, %save.t = irs.kernel "save"(%w, mut %a) for i0 < 100000 {
    v0 = load f32 %w[i0]
    v1 = sin v0
    store %a[i0] = v1
  }
  %w.new, %read.t = irs.kernel "read"(mut %w, %x) after(%save.t) for i0 < 100000 {
    v0 = load f32 %w[i0]
    v1 = load f32 %x[i0 + 1]
    v2 = add v0, v1
    store %w[i0] = v2
  }
  %x.new, %write.t = irs.kernel "write"(%a.new, mut %x) after(%read.t) for i0 < 100000 {
    v0 = load f32 %a.new[i0]
    store %x[i0] = v0
  }
  irs.return()
}
