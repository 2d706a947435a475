from kbest._engine.trellis.trellis import Trellis
from kbest._support.arrays import Array
from kbest.definitions.labels import LabelEncoder

def compute_output_probabilities(trellis: Trellis, segments: Array, encoder: LabelEncoder) -> Array: ...
