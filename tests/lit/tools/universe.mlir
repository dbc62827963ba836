// xdsl-opt finds the dialect, its verifier and the passes, and irsched-opt reads what it prints.
// RUN: xdsl-opt %s -p 'lower-to-kernels,elide-copies,fuse{rounds=2}' | irsched-opt | filecheck %s
// RUN: sed 's/ after(.*)//' %s | not xdsl-opt 2>&1 | filecheck %s --check-prefix WRONG

// CHECK: irs.kernel "sin+neg"(mut %x, mut %y)
// WRONG: the edge after(%y.t) is missing
irs.graph @f(mut %x: f32[8]) {
  %y, %y.t = irs.call "aten.sin.default"(%x) -> f32[8]
  %x.new, %neg.t = irs.call "aten.neg_.default"(mut %x) after(%y.t)
  irs.return(%y)
}
