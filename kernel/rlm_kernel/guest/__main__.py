"""Entry point of the kernel process. Its arguments are two sockets' descriptors and a folder."""

import sys

from rlm_kernel.guest.supervisor import supervise

supervise(lifeline=int(sys.argv[1]), handoff=int(sys.argv[2]), folder=sys.argv[3])
