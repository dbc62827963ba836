// What is wrong with a kernel's operands or values.
// RUN: irsched-opt %s --split-input-file --verify-diagnostics | filecheck %s

// A kernel takes whole versions.
irs.graph @f(mut %x: f32[8]) {
  %v = irs.view %x -> f32[4]
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) takes whole versions, each once
  %x.new, %t = irs.kernel(mut %v) for i0 < 4 {
    v0 = const f32 1.0
    store %v[i0] = v0
  }
  irs.return()
}

// -----

// It stores something,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) needs a loop nest, and a store in each
  %t = irs.kernel(%x) for i0 < 8 {
    v0 = load f32 %x[i0]
  }
  irs.return()
}

// -----

// and marks where.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) must mark as mut exactly the operands that it stores to
  %t = irs.kernel(%x) for i0 < 8 {
    v0 = const f32 1.0
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// It touches only its operands,
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: a kernel can only touch its operands
    v0 = load f32 %y[i0]
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// within their storage,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) reaches outside %x at i0
  %x.new, %t = irs.kernel(mut %x) for i0 < 9 {
    v0 = const f32 1.0
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// and no array on the host.
irs.graph @f(mut %x: f32[8], %y: f32[8] on "cpu") {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) can take from the host only single numbers
  %x.new, %t = irs.kernel(mut %x, %y) for i0 < 8 {
    v0 = load f32 %y[i0]
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// Values are defined before their use,
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: v0 is not defined
    store %x[i0] = v0
  }
  irs.return()
}

// -----

// by known operations,
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = load f32 %x[i0]
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: unknown operation gelu
    v1 = gelu v0
  }
  irs.return()
}

// -----

// on operands of one type,
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = load f32 %x[i0]
    v1 = index i0
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: add takes 2 of one type
    v2 = add v0, v1
  }
  irs.return()
}

// -----

// which is not a narrow float,
irs.graph @f(mut %x: f16[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = load f16 %x[i0]
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: exp does not take f16: cast it first
    v1 = exp v0
  }
  irs.return()
}

// -----

// nor one that only calls know.
irs.graph @f(mut %x: c64[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: kernels do not compute with c64
    v0 = load c64 %x[i0]
  }
  irs.return()
}

// -----

// A constant fits its type.
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: expected a number of type i32
    v0 = const i32 1.5
  }
  irs.return()
}

// -----

// A condition is an i1.
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = load f32 %x[i0]
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: where takes an i1 and two values of one type
    v1 = where v0, v0, v0
  }
  irs.return()
}

// -----

// An index is an integer.
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = load f32 %x[i0]
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: an index must be an integer, not f32
    store %x[lookup(v0, 8)] = v0
  }
  irs.return()
}

// -----

// A reduction needs an inner loop.
irs.graph @f(mut %x: f32[8]) {
  %x.new, %t = irs.kernel(mut %x) for i0 < 8 {
    v0 = load f32 %x[i0]
    // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: sum needs a loop to reduce over
    v1 = sum v0
  }
  irs.return()
}

// -----

// Loops have different names,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: the loop i0 is repeated
  %x.new, %t = irs.kernel(mut %x) for i0 < 2, i0 < 4 {}
  irs.return()
}

// -----

// and run forwards.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: the extent of i0 cannot be negative
  %x.new, %t = irs.kernel(mut %x) for i0 < -8 {}
  irs.return()
}

// -----

// The generic syntax numbers the operands, and can count too far.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.kernel (%t) has no operand 1
  %x.new, %t = "irs.kernel"(%x) <{arguments = #irs.arguments<(mut operand 0) -> none>, body = #irs.body< for i0 < 8 {
    v0 = load f32 operand 1[i0]
    store operand 0[i0] = v0
  }>}> : (!irs.tensor<f32[8]>) -> (!irs.tensor<f32[8]>, !irs.token)
  irs.return()
}
