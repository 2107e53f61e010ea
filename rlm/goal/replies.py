"""What each role answers. Models are shown the schemas of these, with their descriptions."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
# It names a folder and a branch.
_Id = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,59}$")]


class _Reply(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)


class Criterion(_Reply):
    text: _Text
    command: str | None = Field(None, description="A shell command that exits 0 only if it holds")


class TaskSpec(_Reply):
    id: _Id
    title: _Text
    scope: _Text
    acceptance: list[Criterion]
    blast_radius: list[str] = Field(description="Globs of the paths that it should change")
    depends_on: list[_Id] = []
    replaces: list[_Id] = Field(
        [], description="Earlier tasks whose commands are meant to fail once this one is done"
    )

    @property
    def commands(self) -> list[str]:
        return [one.command for one in self.acceptance if one.command and one.command.strip()]


class Plan(_Reply):
    tasks: list[TaskSpec]
    checks: list[_Text] = []


class Work(_Reply):
    summary: str
    amendment: str | None = Field(None, description="A change that the rest of the plan needs")


class Finding(_Reply):
    text: _Text
    path: str | None = None
    severity: Literal["blocking", "major", "minor"] = Field(
        "blocking", description="Only blocking findings are mended now; the others are deferred"
    )


class Review(_Reply):
    verdict: Literal["approve", "rework"]
    findings: list[Finding] = []


class Resolution(_Reply):
    resolved: bool
    summary: str = ""


class Ruling(_Reply):
    ruling: _Text


class Sweep(_Reply):
    resolved: list[str] = Field(description="The ids of the items that you dealt with")


class Judgement(_Reply):
    achieved: bool
    tests_weakened: bool
    gaps: list[_Text] = []
