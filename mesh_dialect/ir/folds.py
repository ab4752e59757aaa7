"""The trait through which `canonicalize` finds our folds."""

from xdsl.pattern_rewriter import RewritePattern
from xdsl.traits import HasCanonicalizationPatternsTrait


class HasMeshFolds(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        from mesh_dialect.ir.canonicalization import PATTERNS  # They import the ops.

        return PATTERNS
