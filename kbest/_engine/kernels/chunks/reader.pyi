from typing import final

@final
class LaneReader: ...
