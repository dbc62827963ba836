"""The time and memory of `irsched-opt -p default` as a graph grows. It needs no GPU."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# A sharded layer, and an update of its weight in place. `$` is its number and `@` the last one's.
LAYER = """\
  %all$ = irs.empty -> bf16[2048, 2048]
  %gather$, %gather$.t = irs.all_gather(mut %all$, %w$, group = "0", ranks = 8) FOLLOWS
  %full$, %full$.t = irs.wait(%gather$)
  %square$, %square$.t = irs.call "aten.mul.Tensor"(%x@, %x@) -> bf16[4096, 2048]
  %mean$, %mean$.t = irs.call "aten.mean.dim"(%square$, [1], true) -> bf16[4096, 1]
  %scale$, %scale$.t = irs.call "aten.rsqrt.default"(%mean$) -> bf16[4096, 1]
  %normed$, %normed$.t = irs.call "aten.mul.Tensor"(%x@, %scale$) -> bf16[4096, 2048]
  %h$, %h$.t = irs.call "aten.mm.default"(%normed$, %full$) -> bf16[4096, 2048]
  %gate$, %gate$.t = irs.call "aten.sigmoid.default"(%h$) -> bf16[4096, 2048]
  %gated$, %gated$.t = irs.call "aten.mul.Tensor"(%h$, %gate$) -> bf16[4096, 2048]
  %x$, %x$.t = irs.call "aten.add.Tensor"(%x@, %gated$) -> bf16[4096, 2048]
  %turned$ = irs.view %normed$ -> bf16[2048, 4096] strides [1, 2048]
  %grad$, %grad$.t = irs.call "aten.mm.default"(%turned$, %gated$) -> bf16[2048, 2048]
  %part$ = irs.empty -> bf16[256, 2048]
  %sum$, %sum$.t = irs.reduce_scatter(mut %part$, %grad$, group = "0", ranks = 8, op = "sum") \
follows(%gather$.t)
  %own$, %own$.t = irs.wait(%sum$)
  %step$, %step$.t = irs.call "aten.mul.Tensor"(%own$, 0.01) -> bf16[256, 2048]
  %next$, %next$.t = irs.call "aten.sub.Tensor"(%w$, %step$) -> bf16[256, 2048]
  %w$.new, %w$.t = irs.mutate(mut %w$, %next$) after(%full$.t, %next$.t)
"""


def graph_of(ops: int) -> str:
    numbers = range(1, ops // LAYER.count("\n") + 1)
    weights = "".join(f", mut %w{n}: bf16[256, 2048]" for n in numbers)
    layers = (
        LAYER.replace("FOLLOWS", "follows(%sum@.t)" * (n > 1))
        .replace("$", str(n))
        .replace("@", str(n - 1))
        for n in numbers
    )
    body = f"{''.join(layers)}  irs.return(%x{len(numbers)})\n"
    return f"irs.graph @layers(%x0: bf16[4096, 2048]{weights}) {{\n{body}}}\n"


def seconds_and_megabytes(path: Path) -> tuple[float, float]:
    command = [sys.executable, "-m", "irsched.tools.opt", path, "-p", "default"]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("irsched-opt failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", type=int, default=[0, 1000, 10_000, 100_000])
    with tempfile.TemporaryDirectory() as folder:
        for ops in parser.parse_args().ops:
            (path := Path(folder, "layers.mlir")).write_text(graph_of(ops))
            print("{:8} ops: {:7.2f} s, {:5.0f} MB".format(ops, *seconds_and_megabytes(path)))


if __name__ == "__main__":
    main()
