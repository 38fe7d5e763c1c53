"""Every override. One is called with the function that it stands in for, and then that function's arguments.

Those of higher-order ops go by the op's name, and get only the arguments.
"""

from exporter.capture.overrides.data import DATA
from exporter.capture.overrides.filters import of_loaded_libraries
from exporter.capture.overrides.forward_mode import with_forward_mode
from exporter.capture.overrides.functions import FUNCTIONS
from exporter.capture.overrides.higher_order import HIGHER_ORDER
from exporter.capture.overrides.indexing import INDEXING
from exporter.capture.overrides.layers import LAYERS
from exporter.capture.overrides.numerics import NUMERICS
from exporter.capture.overrides.observers import OBSERVERS
from exporter.capture.overrides.quantized import QUANTIZED
from exporter.capture.overrides.quantized_recurrent import QUANTIZED_RECURRENT
from exporter.capture.overrides.signatures import Overrides
from exporter.capture.overrides.sparse import with_sparse
from exporter.capture.overrides.splitting import SPLITTING
from exporter.capture.overrides.symbolics import ops_with_symbolics

OVERRIDES = (
    DATA
    | FUNCTIONS
    | HIGHER_ORDER
    | INDEXING
    | LAYERS
    | NUMERICS
    | OBSERVERS
    | QUANTIZED
    | QUANTIZED_RECURRENT
    | SPLITTING
)


def all_overrides() -> Overrides:
    """For a model's own code. Some depend on what the process has imported and registered."""
    return with_forward_mode(with_sparse(OVERRIDES)) | of_loaded_libraries() | ops_with_symbolics()
