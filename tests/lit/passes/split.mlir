// RUN: irsched-opt %s -p 'estimate-costs,split' | filecheck %s
// RUN: irsched-opt %s -p 'estimate-costs,split{chunks=2}' | filecheck %s --check-prefix TWO

// Nothing else can hide this sum, so each chunk of rows is sent while the next is computed.
// CHECK-LABEL: @exposed(
// CHECK: "aten.mm.out"
// CHECK: irs.all_reduce
// CHECK: "aten.mm.out"
// CHECK: irs.all_reduce
// TWO-LABEL: @exposed(
// TWO: irs.view %x -> bf16[4096, 4096]{{$}}
// TWO: irs.view %x -> bf16[4097, 4096] offset 16777216
irs.graph @exposed(%x: bf16[8193, 4096], %w: bf16[4096, 8192]) {
  %h, %h.t = irs.call "aten.mm.default"(%x, %w) -> bf16[8193, 8192]
  %sum, %sum.t = irs.all_reduce(mut %h, group = "0", ranks = 8, op = "sum")
  %y, %y.t = irs.wait(%sum)
  irs.return(%y)
}

// With few rows the matmul's time goes into reading the weight, which each chunk would do again.
// CHECK-LABEL: @decode(
// CHECK: "aten.mm.default"
// CHECK-COUNT-1: irs.all_reduce
// CHECK-NEXT: irs.wait
// TWO-LABEL: @decode(
irs.graph @decode(%x: bf16[16, 4096], %w: bf16[4096, 8192]) {
  %h, %h.t = irs.call "aten.mm.default"(%x, %w) -> bf16[16, 8192]
  %sum, %sum.t = irs.all_reduce(mut %h, group = "0", ranks = 8, op = "sum")
  %y, %y.t = irs.wait(%sum)
  irs.return(%y)
}

// A chunk has some rows of every rank. They go straight to their places, as a batch of matmuls.
// TWO-LABEL: @gathered(
// TWO-COUNT-2: irs.all_gather
// TWO: -> bf16[2, 3, 4] strides [24, 4, 1]{{$}}
// TWO-NEXT: "aten.bmm.out"
// TWO: -> bf16[2, 3, 4] strides [24, 4, 1] offset 12
// TWO-NEXT: "aten.bmm.out"
irs.graph @gathered(%x: bf16[6, 8], %w: bf16[8, 4]) {
  %all = irs.empty -> bf16[12, 8]
  %gather, %gather.t = irs.all_gather(mut %all, %x, group = "0", ranks = 2)
  %h, %h.t = irs.wait(%gather)
  %y, %y.t = irs.call "aten.mm.default"(%h, %w) -> bf16[12, 4]
  irs.return(%y)
}

// A matmul that sums over the rows needs all of them, so it stays whole.
// TWO-LABEL: @contracted(
// TWO-COUNT-2: irs.all_gather
// TWO: "aten.mm.default"
irs.graph @contracted(%x: bf16[6, 8], %w: bf16[4, 12]) {
  %all = irs.empty -> bf16[12, 8]
  %gather, %gather.t = irs.all_gather(mut %all, %x, group = "0", ranks = 2)
  %h, %h.t = irs.wait(%gather)
  %y, %y.t = irs.call "aten.mm.default"(%w, %h) -> bf16[4, 8]
  irs.return(%y)
}
