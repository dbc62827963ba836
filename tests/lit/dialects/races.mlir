// The programs of a kernel run in any order, so a kernel that needs one is refused.
// RUN: irsched-opt %s --split-input-file --verify-diagnostics | filecheck %s

// Each iteration may load what it stores.
// CHECK: irs.graph @same_index
irs.graph @same_index(mut %x: f32[100000]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 100000 {
    v0 = load f32 %x[i0]
    v1 = neg v0
    store %x[i0] = v1
  }
  irs.return()
}

// -----

// It may not load what its neighbour stores,
irs.graph @f(mut %x: f32[100000]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) races on %x: it loads what another iteration stores
  %x.new, %t = irs.kernel(mut %x) for i0 < 99999 {
    v0 = load f32 %x[i0 + 1]
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// unless one program can hold them all,
// CHECK: irs.graph @short_shift
irs.graph @short_shift(mut %x: f32[100000]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 7 {
    v0 = load f32 %x[i0 + 1]
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// or they exchange values in pairs.
// CHECK: irs.graph @flip
irs.graph @flip(mut %x: f32[100000]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 100000 {
    v0 = load f32 %x[99999 - i0]
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// Odd and even elements never meet.
// CHECK: irs.graph @parity
irs.graph @parity(mut %x: f32[100000]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 50000 {
    v0 = load f32 %x[2*i0 + 1]
    store %x[2*i0] = v0
  }
  irs.return()
}

// -----

// Stores are injective,
irs.graph @f(mut %x: f32[100000]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) races on %x: two iterations may store to one address
  %x.new, %t = irs.kernel(mut %x) for i0 < 4, i1 < 4 {
    v0 = const f32 1.0
    store %x[i0 + i1] = v0
  }
  irs.return()
}

// -----

// or atomic,
// CHECK: irs.graph @atomic
irs.graph @atomic(mut %x: f32[100000]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 4, i1 < 4 {
    v0 = const f32 1.0
    store sum %x[i0 + i1] = v0
  }
  irs.return()
}

// -----

// and apart from each other.
irs.graph @f(mut %x: f32[100000]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) races on %x: two stores may reach one address
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = const f32 1.0
    store %x[i0] = v0
    store %x[i0 + 7] = v0
  }
  irs.return()
}

// -----

// Indices may repeat, so a scatter does not load even from its own address.
irs.graph @f(mut %x: f32[100000], %at: i64[100]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) races on %x: it loads what it scatters to
  %x.new, %t = irs.kernel(mut %x, %at) for i0 < 100 {
    v0 = load i64 %at[i0]
    v1 = load f32 %x[lookup(v0, 100000)]
    v2 = neg v1
    store %x[lookup(v0, 100000)] = v2
  }
  irs.return()
}

// -----

// Addresses are compared as bytes.
irs.graph @f(mut %x: f32[100000]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) races on %x: it loads and stores one address in different widths
  %x.new, %t = irs.kernel(mut %x) for i0 < 100000 {
    v0 = load f16 %x[i0]
    v1 = cast f32 v0
    store %x[i0] = v1
  }
  irs.return()
}

// -----

// Nests of one launch share nothing that one of them writes.
irs.graph @f(mut %x: f32[100000], mut %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) races on %x: one loop nest stores where another loads or stores
  %x.new, %y.new, %t = irs.kernel(mut %x, mut %y) for i0 < 8 {
    v0 = const f32 1.0
    store %x[i0] = v0
  } for i0 < 8 {
    v0 = load f32 %x[i0]
    store %y[i0] = v0
  }
  irs.return()
}
