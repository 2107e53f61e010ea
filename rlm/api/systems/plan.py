from rlm.api.systems.base import System


class PlanSystem(System):
    name = "plan"
