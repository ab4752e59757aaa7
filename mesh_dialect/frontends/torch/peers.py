"""The modules of the `torch` extra."""

from importlib import import_module
from typing import Any

try:
    torch: Any = import_module("torch")
    attention: Any = import_module("torch.nn.attention")
    dispatch: Any = import_module("torch.utils._python_dispatch")
    fakes: Any = import_module("torch._subclasses.fake_tensor")
    proxy: Any = import_module("torch.fx.experimental.proxy_tensor")
    pytree: Any = import_module("torch.utils._pytree")
    torch_mlir: Any = import_module("torch_mlir.fx")
    torch_mlir_utils: Any = import_module("torch_mlir.compiler_utils")
except ImportError:
    raise ImportError("partition_torch needs an extra: pip install 'mesh-opt[torch]'") from None
