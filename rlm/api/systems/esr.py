from rlm.api.systems.base import System


class EsrSystem(System):
    name = "esr"
