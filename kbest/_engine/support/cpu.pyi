AVAILABLE: tuple[str, ...]
ACTIVE: str
LANES: int
