"""Declares the state graph."""

from rlm.esr import commands
from rlm.esr.connections import Connections
from rlm.esr.project import EsrSettings
from rlm.esr.service import MOUNT, GraphService
from rlm.plugin import System
from rlm_esr.guest import NoteCalls
from rlm_kernel.mounts import Mount

SYSTEM = System(
    "esr",
    GraphService,
    functions=(GraphService._call, GraphService._begin, GraphService._end),
    mounts=(MOUNT, Mount("memory", guest=NoteCalls, summary="", deferred=True)),
    commands=(commands.show, commands.clear, commands.notes),
    cli="rlm.esr.cli:register",
    settings=EsrSettings,
    at_root=Connections,
)
