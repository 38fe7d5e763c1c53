"""Every override. One is called with the function that it stands in for, and then that function's arguments.

Those of higher-order ops go by the op's name, and get only the arguments.
"""

from exporter.capture.overrides.data import DATA
from exporter.capture.overrides.functions import FUNCTIONS
from exporter.capture.overrides.higher_order import HIGHER_ORDER
from exporter.capture.overrides.indexing import INDEXING
from exporter.capture.overrides.layers import LAYERS
from exporter.capture.overrides.numerics import NUMERICS
from exporter.capture.overrides.observers import OBSERVERS
from exporter.capture.overrides.quantized import QUANTIZED
from exporter.capture.overrides.quantized_recurrent import QUANTIZED_RECURRENT
from exporter.capture.overrides.splitting import SPLITTING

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
