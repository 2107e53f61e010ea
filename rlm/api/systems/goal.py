from rlm.api.systems.base import System


class GoalSystem(System):
    name = "goal"
