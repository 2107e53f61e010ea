"""The process that `Runtime.command_for` starts."""

import os
import pkgutil
import sys

import anyio

from rlm import logs
from rlm.runtime.tree import Runtime

logs.configure()
anyio.run(pkgutil.resolve_name(sys.argv[1]), Runtime(), *sys.argv[2:])
os._exit(0)  # Someone may wait for this process, and unloading the SDKs takes long.
