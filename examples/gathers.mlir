// Three weights are gathered, and each feeds a matmul.
irs.graph @layers(%x: bf16[4096, 4096], %a: bf16[512, 4096], %b: bf16[512, 4096], %c: bf16[512, 4096]) {
  %a.all = irs.empty -> bf16[4096, 4096]
  %a.start, %a.t = irs.all_gather(mut %a.all, %a, group = "0", ranks = 8)
  %b.all = irs.empty -> bf16[4096, 4096]
  %b.start, %b.t = irs.all_gather(mut %b.all, %b, group = "0", ranks = 8) follows(%a.t)
  %c.all = irs.empty -> bf16[4096, 4096]
  %c.start, %c.t = irs.all_gather(mut %c.all, %c, group = "0", ranks = 8) follows(%b.t)
  %wa, %wa.t = irs.wait(%a.start)
  %h, %h.t = irs.call "aten.mm.default"(%x, %wa) -> bf16[4096, 4096]
  %wb, %wb.t = irs.wait(%b.start)
  %g, %g.t = irs.call "aten.mm.default"(%h, %wb) -> bf16[4096, 4096]
  %wc, %wc.t = irs.wait(%c.start)
  %y, %y.t = irs.call "aten.mm.default"(%g, %wc) -> bf16[4096, 4096]
  irs.return(%y)
}
