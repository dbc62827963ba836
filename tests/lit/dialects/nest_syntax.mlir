// A kernel's loads see memory as it was before the kernel. Addresses are flat, in elements.
// RUN: %roundtrip

// Narrow floats are cast before any arithmetic.
irs.graph @pointwise(mut %x: bf16[s0], %scale: object) format 1 {
  %x.new, %t = irs.kernel "scale"(mut %x, %scale) for i0 < s0 {
    v0 = load bf16 %x[i0]
    v1 = cast f32 v0
    v2 = const f32 0.0
    v3 = gt v1, v2
    v4 = load f32 %scale[0]
    v5 = mul v1, v4
    v6 = where v3, v1, v5
    v7 = cast bf16 v6
    store %x[i0] = v7
  }
  irs.return()
}

// A reduction runs over the `r` loops. A store happens once a row, or once a column.
irs.graph @reduction(mut %x: f32[4, 64], mut %sums: f32[4]) format 1 {
  %x.new, %sums.new, %t = irs.kernel "normalise"(mut %x, mut %sums) for i0 < 4 reduce r0 < 64 {
    v0 = load f32 %x[64*i0 + r0]
    v1 = sum v0
    v2 = div v0, v1
    store %x[64*i0 + r0] = v2
    store %sums[i0] = v1
  }
  irs.return()
}

// `lookup` makes a checked index of data, and an atomic store lets indices repeat.
irs.graph @scatter(mut %bins: i64[16], %at: i64[100]) format 1 {
  %bins.new, %t = irs.kernel "scatter"(mut %bins, %at) for i0 < 100 {
    v0 = load i64 %at[i0]
    v1 = index floordiv(i0, 3)
    store sum %bins[lookup(v0, 16)] = v1
  }
  irs.return()
}

// A load outside its `window` is masked, and `inside` says where.
irs.graph @pad(mut %out: f32[10], %x: f32[8]) format 1 {
  %out.new, %t = irs.kernel "pad"(mut %out, %x) for i0 < 10 {
    v0 = inside i0 - 1, 8
    v1 = load f32 %x[window(i0 - 1, 8)]
    v2 = const f32 -inf
    v3 = where v0, v1, v2
    store %out[i0] = v3
  }
  irs.return()
}

// One launch may run several nests, and a nest may have no loop.
irs.graph @two_nests(mut %x: f32[8], mut %flag: i1[]) format 1 {
  %x.new, %flag.new, %t = irs.kernel "fill"(mut %x, mut %flag) for i0 < 8 {
    v0 = const f32 1.0
    store %x[i0] = v0
  } for {
    v0 = const i1 true
    store %flag[0] = v0
  }
  irs.return()
}
