// What is wrong with one op, type or graph in itself.
// RUN: irsched-opt %s --split-input-file --verify-diagnostics | filecheck %s

// A graph ends in a return,
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph must be one block that ends in irs.return
irs.graph @f() {
}

// -----

// and has only one.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.return cannot stand here
  irs.return()
  irs.return()
}

// -----

// A file holds only graphs.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: expected irs.graph, not irs.empty
%x = irs.empty -> f32[8]

// -----

// The text carries the version of its format.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: this irsched reads format 1, not 2
irs.graph @f() format 2 {
  irs.return()
}

// -----

// An input starts where its storage does.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph has an input with an offset
irs.graph @f(%x: f32[8] offset 2) {
  irs.return()
}

// -----

// A hint is a value that its symbol can have.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph has a hint for s0
irs.graph @f(%x: f32[s0]) hints(s0 = -1) {
  irs.return()
}

// -----

// A symbol is bound where it stands alone, so that it can be read off.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph uses s0, which no input or earlier result binds
irs.graph @f(%x: f32[2*s0]) {
  irs.return()
}

// -----

// Symbols have fixed spellings.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: unknown name batch: symbols are spelled like s0
irs.graph @f(%x: f32[batch]) {
  irs.return()
}

// -----

// So have dtypes.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: expected a dtype: one of i1,
irs.graph @f(%x: float[8]) {
  irs.return()
}

// -----

// Each size has a stride.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: 2 sizes need as many strides, not 1
irs.graph @f(%x: f32[2, 4] strides [1]) {
  irs.return()
}

// -----

// Neither is negative.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: sizes, strides and offsets cannot be negative
irs.graph @f(%x: f32[8] strides [-1]) {
  irs.return()
}

// -----

// Nor is a divisor.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: floordiv takes two operands, and no negative divisor
irs.graph @f(%x: f32[s0, floordiv(s0, -2)]) {
  irs.return()
}

// -----

// A window masks a load, and means nothing in a size.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: unknown name window
irs.graph @f(%x: f32[s0, window(s0, 4)]) {
  irs.return()
}

// -----

// Sizes have a limit, which holds for their hints too.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph has a size beyond the limit of 2^52
irs.graph @f(%x: f32[s0, s0]) hints(s0 = 1000000000) {
  irs.return()
}

// -----

// A value is defined before its use.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: %x is not defined before this use
  %t = irs.call "demo.f"(%x)
  irs.return()
}

// -----

// A token is defined somewhere.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: %typo.t is not defined
  %t = irs.control_deps() after(%typo.t)
  irs.return()
}

// -----

// Tokens and futures are not data.
irs.graph @f() {
  %a.t = irs.control_deps()
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "demo.f" (%t) takes %a.t, which is a token or a future, as a value
  %t = irs.call "demo.f"(%a.t)
  irs.return()
}

// -----

// Only a tensor has versions.
irs.graph @f(%n: int<s0>) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: only a tensor can be overwritten
  %m, %t = irs.call "demo.f"(mut %n)
  irs.return()
}

// -----

// Keywords come last,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: a positional argument cannot follow a keyword
  %t = irs.call "demo.f"(a = 1, 2)
  irs.return()
}

// -----

// and once each.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: the keyword a is repeated
  %t = irs.call "demo.f"(a = 1, a = 2)
  irs.return()
}

// -----

// A view is of a tensor,
irs.graph @f(%n: int<s0>) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.view needs a tensor
  %v = irs.view %n -> f32[]
  irs.return()
}

// -----

// stays on its device,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.view cannot change the device
  %v = irs.view %x -> f32[8] on "cpu"
  irs.return()
}

// -----

// and within its storage.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.view to f32[4] offset 5 reaches outside %x, which is f32[8]
  %v = irs.view %x -> f32[4] offset 5
  irs.return()
}

// -----

// A new storage has no offset.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.empty makes a storage, which starts at offset 0
  %x = irs.empty -> f32[8] offset 1
  irs.return()
}

// -----

// A constant lists all its elements,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.constant needs a number for each element of a contiguous f32[3]
  %c = irs.constant [1.0, 2.0] -> f32[3]
  irs.return()
}

// -----

// as numbers of its kind.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.constant needs a number for each element of a contiguous i64[1]
  %c = irs.constant [nan] -> i64[1]
  irs.return()
}

// -----

// A call names its operator,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call (%t) needs the name of an operator
  %t = irs.call()
  irs.return()
}

// -----

// and its effects are known ones,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "demo.f" (%t) has the effect "noisy", not one of
  %t = irs.call "demo.f"() {effects = ["noisy"]}
  irs.return()
}

// -----

// in a list.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call "demo.f" (%t) needs a list of strings as effects
  %t = irs.call "demo.f"() {effects = "random"}
  irs.return()
}

// -----

// A mutate marks its destination,
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.mutate (%t) takes (mut %operand, %operand)
  %t = irs.mutate(%x, %y)
  irs.return()
}

// -----

// takes a tensor,
irs.graph @f(mut %x: f32[8], %y: object) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.mutate (%t) copies from a tensor
  %x.new, %t = irs.mutate(mut %x, %y)
  irs.return()
}

// -----

// does not cast,
irs.graph @f(mut %x: f32[8], %y: f16[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.mutate (%t) cannot copy f16[8] into f32[8]
  %x.new, %t = irs.mutate(mut %x, %y)
  irs.return()
}

// -----

// and does not read what it writes.
irs.graph @f(mut %x: f32[8]) {
  %low = irs.view %x -> f32[7]
  %high = irs.view %x -> f32[7] offset 1
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.mutate (%t) has two operands that may overlap in %x
  %x.new, %t = irs.mutate(mut %high, %low)
  irs.return()
}

// -----

// Only calls and items give new values.
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.control_deps (%t) gives no new values
  %x, %t = irs.control_deps() -> f32[8]
  irs.return()
}

// -----

// An item reads one element,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.item (%t) reads tensors of one element
  %n, %t = irs.item(%x) -> object
  irs.return()
}

// -----

// to the host.
irs.graph @f(%x: f32[]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.item (%t) gives an int or an object
  %n, %t = irs.item(%x) -> f32[]
  irs.return()
}

// -----

// An assert does not wait for the device.
irs.graph @f(%ok: i1[]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.assert (%t) takes (%condition, "message")
  %t = irs.assert(%ok, "no")
  irs.return()
}

// -----

// A collective has all its settings,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_reduce (%t) has a missing, unknown or ill-typed op
  %f, %t = irs.all_reduce(mut %x, group = "0", ranks = 2)
  irs.return()
}

// -----

// a known reduction,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_reduce (%t) reduces by "mean", not one of sum,
  %f, %t = irs.all_reduce(mut %x, group = "0", ranks = 2, op = "mean")
  irs.return()
}

// -----

// and a peer in its group.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.send (%t) needs at least one rank, and a peer among them
  %f, %t = irs.send(%x, group = "0", ranks = 2, peer = 2)
  irs.return()
}

// -----

// It marks what it writes.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.recv (%t) takes (mut %buffer) before its keywords
  %f, %t = irs.recv(%x, group = "0", ranks = 2, peer = 1)
  irs.return()
}

// -----

// Its buffers are tensors,
irs.graph @f(%x: object) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.send (%t) transfers tensors only
  %f, %t = irs.send(%x, group = "0", ranks = 2, peer = 1)
  irs.return()
}

// -----

// of one dtype,
irs.graph @f(mut %x: f32[8], mut %y: f16[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_reduce (%t) needs one dtype and device
  %f, %t = irs.all_reduce(mut %x, mut %y, group = "0", ranks = 2, op = "sum")
  irs.return()
}

// -----

// and contiguous, since c10d would write to the gaps.
irs.graph @f(mut %x: f32[8]) {
  %even = irs.view %x -> f32[4] strides [2]
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_reduce (%t) needs contiguous buffers, not f32[4] strides [2]
  %f, %t = irs.all_reduce(mut %even, group = "0", ranks = 2, op = "sum")
  irs.return()
}

// -----

// A gather multiplies the size by the ranks,
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_gather (%t) cannot gather f32[8] from 2 ranks into f32[8]
  %f, %t = irs.all_gather(mut %x, %y, group = "0", ranks = 2)
  irs.return()
}

// -----

// and a scatter divides it.
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.reduce_scatter (%t) cannot scatter f32[8] over 2 ranks into f32[8]
  %f, %t = irs.reduce_scatter(mut %x, %y, group = "0", ranks = 2, op = "sum")
  irs.return()
}

// -----

// An all_to_all exchanges rows of one shape,
irs.graph @f(mut %x: f32[8], %y: f32[4, 2]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_to_all (%t) needs rows of one shape
  %f, %t = irs.all_to_all(mut %x, %y, group = "0", ranks = 2)
  irs.return()
}

// -----

// in equal parts,
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_to_all (%t) cannot cut 8 rows into 3 equal parts
  %f, %t = irs.all_to_all(mut %x, %y, group = "0", ranks = 3)
  irs.return()
}

// -----

// or with a split for each rank,
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_to_all (%t) needs 2 sizes as input_splits
  %f, %t = irs.all_to_all(mut %x, %y, group = "0", ranks = 2, input_splits = [8])
  irs.return()
}

// -----

// which cover the buffer.
irs.graph @f(mut %x: f32[8], %y: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.all_to_all (%t) has input_splits that add up to 7, not 8 rows
  %f, %t = irs.all_to_all(mut %x, %y, group = "0", ranks = 2, input_splits = [3, 4])
  irs.return()
}

// -----

// A wait takes a future.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.wait (%t) takes the future of a collective
  %t = irs.wait(%x)
  irs.return()
}

// -----

// The generic syntax can leave out a property,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.call is malformed
  %t = "irs.call"() : () -> !irs.token
  irs.return()
}

// -----

// an operand,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.free (%t) must name each of its value operands once
  %t = "irs.free"() <{arguments = #irs.arguments<(mut operand 0) -> none>}> : () -> !irs.token
  irs.return()
}

// -----

// or a result,
irs.graph @f() {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.control_deps must give the next versions, its new values and a token
  "irs.control_deps"() <{arguments = #irs.arguments<() -> none>}> : () -> ()
  irs.return()
}

// -----

// and can put data where a token belongs.
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.control_deps (%t) can overwrite only tensors, and come after only tokens
  %t = "irs.control_deps"(%x) <{arguments = #irs.arguments<() -> none>}> : (!irs.tensor<f32[8]>) -> !irs.token
  irs.return()
}

// -----

// It can also mark an input that is not there,
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph lists as writable an input that it does not have
"irs.graph"() <{sym_name = "f", writable_inputs = [#builtin.int<0>], hints = {}}> ({
  "irs.return"() <{arguments = #irs.arguments<() -> none>}> : () -> ()
}) : () -> ()

// -----

// or use the type of another dialect.
// CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.graph takes only tensors, ints and objects
"irs.graph"() <{sym_name = "f", writable_inputs = [], hints = {}}> ({
^entry(%x: i32):
  "irs.return"() <{arguments = #irs.arguments<() -> none>}> : () -> ()
}) : () -> ()

// -----

// A return only hands values over,
irs.graph @f(mut %x: f32[8]) {
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.return takes neither mut nor keywords
  irs.return(mut %x)
}

// -----

// and everything has finished by then.
irs.graph @f() {
  %t = irs.control_deps()
  // CHECK: .mlir:[[# @LINE + 1]]:{{[0-9]+}}: error: irs.return takes no tokens
  "irs.return"(%t) <{arguments = #irs.arguments<() -> none>}> : (!irs.token) -> ()
}
