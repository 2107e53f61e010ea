from rlm.api.systems.base import System


class EsrSystem(System):
    name = "esr"

    async def provider(self) -> tuple[str, str]:
        return "", ""
