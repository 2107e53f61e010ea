from rlm.api.systems.base import System


class MemorySystem(System):
    name = "memory"
