"""How long mesh-opt takes on a small file, beside xdsl-opt: python benchmarks/startup.py"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = 15
PROGRAM = """
mesh.mesh @m(shape = 2)
func.func @f(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<4x6xf32>
  %1 = arith.addf %0, %0 : tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}
"""


def seconds(tool: str) -> float:
    command = [Path(sys.executable).with_name(tool)]
    start = time.perf_counter()
    subprocess.run(command, input=PROGRAM, text=True, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    # In turns, so that a busy moment slows both.
    pairs = [(seconds("mesh-opt"), seconds("xdsl-opt")) for _ in range(RUNS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"mesh-opt {ours:.3f} s, xdsl-opt {theirs:.3f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
