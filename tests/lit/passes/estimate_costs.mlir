// RUN: irsched-opt %s -p 'estimate-costs{latency_us=5 bus_gb_per_s=1}' | filecheck %s

// Work gets a cost from its shapes, and a transfer from the link: 5 us, and 4,000 bytes at 1 GB/s.
// A wait has none of its own, and a cost that is given stays.
// CHECK: irs.send({{.*}}) {cost_ns = 9000 : i64, sms = 4 : i64}
// CHECK-NEXT: "aten.mm.default"{{.*}} {cost_ns = {{[0-9]+}} : i64}
// CHECK-NEXT: "demo.measured.default"() {cost_ns = 7 : i64}
// CHECK-NEXT: irs.wait(%send){{$}}
irs.graph @costs(%x: f32[1000], %w: f32[s0, s0]) hints(s0 = 512) {
  %send, %send.t = irs.send(%x, group = "0", ranks = 2, peer = 1)
  %y, %y.t = irs.call "aten.mm.default"(%w, %w) -> f32[s0, s0]
  %measured.t = irs.call "demo.measured.default"() {cost_ns = 7}
  %wait.t = irs.wait(%send)
  irs.return(%y)
}
