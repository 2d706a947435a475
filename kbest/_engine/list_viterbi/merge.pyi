from typing import final

@final
class Merger:
    def __init__(self, k: int, max_inputs: int) -> None: ...
