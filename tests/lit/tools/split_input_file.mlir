// Each part is read alone, and keeps its line numbers. --verify-diagnostics prints a part's error
// in its place and goes on. Without it, the first error ends the command.
// RUN: irsched-opt %s --split-input-file --verify-diagnostics | filecheck %s
// RUN: not irsched-opt %s --split-input-file 2>&1 | filecheck %s --check-prefix STOPS

// CHECK: irs.graph @before
// STOPS-NOT: irs.graph
irs.graph @before() {
  irs.return()
}

// -----

irs.graph @wrong() {
  // STOPS: error: %x is not defined
  // CHECK: split_input_file.mlir:[[# @LINE + 1]]:14: error: %x is not defined
  irs.return(%x)
}

// -----

// CHECK: irs.graph @after
// STOPS-NOT: irs.graph
irs.graph @after() {
  irs.return()
}
