// A collective writes into the buffers that it is given, and its wait yields their next versions.
// RUN: %roundtrip

// With several buffers it is one coalesced transfer.
irs.graph @all_reduce(mut %a: f32[8], mut %b: f32[s0, 2]) format 1 {
  %sum, %sum.t = irs.all_reduce(mut %a, mut %b, group = "0", ranks = 2, op = "sum")
  %a.new, %b.new, %wait.t = irs.wait(%sum)
  irs.return(%a.new, %b.new)
}

// All collectives form one chain, even across groups.
irs.graph @gather_and_scatter(%x: f32[4]) format 1 {
  %whole = irs.empty -> f32[8]
  %gather, %gather.t = irs.all_gather(mut %whole, %x, group = "tp", ranks = 2)
  %part = irs.empty -> f32[1]
  %scatter, %scatter.t = irs.reduce_scatter(mut %part, %x, group = "dp", ranks = 4, op = "avg") follows(%gather.t)
  %part.new, %scattered.t = irs.wait(%scatter)
  %whole.new, %gathered.t = irs.wait(%gather)
  irs.return(%whole.new, %part.new)
}

// Splits may be symbolic, and absent ones mean equal parts.
irs.graph @all_to_all(%x: f32[8, 4], %a: int<u0>, %b: int<u1>) format 1 {
  %out = irs.empty -> f32[u0 + u1, 4]
  %swap, %swap.t = irs.all_to_all(mut %out, %x, group = "0", ranks = 2, output_splits = [u0, u1], input_splits = none)
  %out.new, %wait.t = irs.wait(%swap)
  irs.return(%out.new)
}

// A send only reads, so its wait yields nothing but a token.
irs.graph @with_a_peer(mut %x: f32[8]) format 1 {
  %cast, %cast.t = irs.broadcast(mut %x, group = "0", ranks = 2, peer = 0)
  %x.cast, %cast.done = irs.wait(%cast)
  %send, %send.t = irs.send(%x.cast, group = "0", ranks = 2, peer = 1, tag = 7) follows(%cast.t)
  %send.done = irs.wait(%send)
  %recv, %recv.t = irs.recv(mut %x.cast, group = "0", ranks = 2, peer = 1) follows(%send.t) after(%send.done)
  %x.new, %recv.done = irs.wait(%recv)
  irs.return()
}
