"""The functions that every cell has. They all run in the guest."""

from rlm_kernel.mounts import Mount
from rlm_kernel.toolbox.files import Tools
from rlm_kernel.toolbox.jobs import Jobs
from rlm_kernel.toolbox.session import SessionTools
from rlm_kernel.toolbox.shell import Commands

TOOLBOX = (
    Mount("", guest=Commands),
    Mount("sh", guest=Jobs),
    Mount("tools", guest=Tools),
    Mount("rlm", guest=SessionTools, featured=("require",)),
)
