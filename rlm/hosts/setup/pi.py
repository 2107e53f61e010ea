"""Gives pi a loader for the extension in our package, so that an upgrade needs no new setup."""

import json
import sys
from pathlib import Path

from rlm.hosts.setup.edits import Edit, Request, folder, read
from rlm_namespace.errors import UsageError

_MARK = "// Written by `rlm setup pi`."
_LOADER = """
import { existsSync } from "node:fs";

const extension = %s;
const python = %s;

export default async function (pi: unknown) {
  // pi must still start after rlm is uninstalled.
  if (existsSync(extension)) (await import(extension)).install(pi, python);
}
"""


def extension(request: Request) -> list[Edit]:
    """Always for all projects: it does nothing without `--rlm`."""
    path = folder("PI_CODING_AGENT_DIR", "~/.pi/agent") / "extensions" / "rlm.ts"
    old = read(path)
    if old is not None and not old.startswith(_MARK):
        raise UsageError(f"{path} was not written by `rlm setup pi`; move it away")
    source = Path(__file__).parents[1] / "pi" / "extension.ts"
    loader = _MARK + _LOADER % (json.dumps(str(source)), json.dumps(sys.executable))
    return [Edit(path, old, None if request.remove else loader)]
