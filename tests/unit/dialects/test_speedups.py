"""The changes that our commands make to xDSL."""

import subprocess
import sys

from xdsl.ir import Operation

SCRIPT = """
from mesh_dialect.dialects.speedups import speed_up_xdsl
speed_up_xdsl()
from xdsl.dialects import arith, math
one, other = (arith.ConstantOp.from_int_and_width(1, 32) for _ in range(2))
assert type(one).__hash__ is type(one.result).__hash__ is object.__hash__
assert len({one, other, one, one.result, other.result, one.result}) == 4
assert "math.absi" in str(math.AbsIOp(one)) and '"math' not in str(math.AbsIOp(one))
"""


def test_ops_keep_their_identity_and_their_syntax():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_xdsl_still_hashes_in_python():
    assert Operation.__hash__ is not object.__hash__
