from kbest._engine.kernels.band_graph import BandStep

SOFTPLUS_ERROR: float

class VectorBandStep(BandStep): ...
