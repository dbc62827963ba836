// The graph, and every op but kernels and collectives.
// RUN: %roundtrip

// Types have symbolic sizes, strides and a device. Hints only steer estimates.
irs.graph @types(mut %x: f32[s0, 8], %t: bf16[4, s1] strides [1, 4], %n: int<s2>, %shift: int<z0>, %scale: object, %step: f64[] on "cpu") hints(s0 = 128, z0 = -1) format 1 {
  %sizes = irs.empty -> u8[2*s0 + 1, floordiv(s1, 2), mod(s2, 3), max(s0, s1)]
  irs.return(%x, [%t, %sizes], none, s0 + 1, %scale)
}

// Views, allocations and constants only name storage, so they have no token.
irs.graph @storage(%x: f32[4, 8]) format 1 {
  %column = irs.view %x -> f32[4] strides [8] offset 3
  %bits = irs.view %x -> i32[32]
  %buffer = irs.empty -> c64[2, 2]
  %table = irs.constant [1.5, -0.0, 1.0e-30, -inf, nan] -> f32[5]
  irs.return(%column, %bits, %buffer, %table)
}

// A call has Python's arguments. `mut` gives a next version, and `_` drops a result.
irs.graph @call(mut %x: f32[4, 4], %y: f32[4, 4]) format 1 {
  %x.new, %add.t = irs.call "aten.add_.Tensor"(mut %x, %y, alpha = -2) loc("model.py":7:3)
  %values, %max.t = irs.call "aten.max.dim"(%x.new, 0, true) -> [f32[1, 4], _]
  %full, %full.t = irs.call "aten.full.default"([2], complex(1.0, -2.5), dtype = torch.complex64, device = device) -> c64[2]
  %note.t = irs.call "demo.note.default"("café \"au lait\"\0A", device("cpu"), [none, []])
  irs.return(%values, %full)
}

// Calls with one effect form a chain.
irs.graph @effects() format 1 {
  %a, %a.t = irs.call "aten.rand.default"([4]) -> f32[4] {effects = ["random"]}
  %b, %b.t = irs.call "aten.rand.default"([4]) -> f32[4] follows(%a.t) {effects = ["random"]}
  irs.return(%a, %b)
}

// A write comes after the reads of the old version. So does a free.
irs.graph @mutate_and_free(mut %x: f32[8]) format 1 {
  %sum, %sum.t = irs.call "aten.sum.default"(%x) -> f32[]
  %first = irs.view %x -> f32[]
  %x.new, %copy.t = irs.mutate(mut %first, %sum) after(%sum.t)
  %free.t = irs.free(mut %sum) after(%copy.t)
  irs.return()
}

// control_deps joins tokens, to state an order that no data needs.
irs.graph @control_deps(%x: f32[8]) format 1 {
  %a, %a.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %b, %b.t = irs.call "aten.cos.default"(%x) -> f32[8]
  %order.t = irs.control_deps() after(%a.t, %b.t)
  %c, %c.t = irs.call "aten.tan.default"(%x) -> f32[8] after(%order.t)
  irs.return(%a, %b, %c)
}

// An item binds a symbol, which later types may use.
irs.graph @item_and_assert(%count: i64[], %scale: f32[1]) format 1 {
  %n, %s, %item.t = irs.item(%count, %scale) -> [int<u0>, object]
  %ok, %ok.t = irs.call "python.le"(u0, 16) -> object
  %assert.t = irs.assert(%ok, "too many rows")
  %rows, %rows.t = irs.call "aten.full.default"([u0, 4], %s) -> f32[u0, 4] after(%assert.t)
  irs.return(%rows)
}
