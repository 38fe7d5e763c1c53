"""The rules of this package, in order."""

from exporter.passes.simplify.common_subexpressions import merge_repeat
from exporter.passes.simplify.constant_folding import fold_constants
from exporter.passes.simplify.peephole import PEEPHOLES

SIMPLIFICATIONS = [*PEEPHOLES, fold_constants, merge_repeat]
