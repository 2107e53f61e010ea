import gc

import anyio

from rlm.hosts.pi.server import serve

anyio.run(serve)
gc.freeze()  # pi waits for this process to exit.
