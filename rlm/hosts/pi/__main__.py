import gc

import anyio

from rlm import logs
from rlm.hosts.pi.server import serve

logs.configure()
anyio.run(serve)
gc.freeze()  # pi waits for this process to exit.
