import anyio

from rlm.hosts.pi.server import serve

anyio.run(serve)
