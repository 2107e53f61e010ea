"""A plan, and a model that plays both the agent and the summariser."""

import re
from pathlib import Path

from rlm.plan.running import instructions

PLAN = """\
# Cache Exchange Rates

Use only the standard library.

## Build
- [ ] Store fetched rates on disk.
- [ ] Expire entries after a day.

## Check
- [ ] Cover expiry with a test, LATER-MARKER.

## Ship
- [ ] Write the changelog.
"""
FILE = Path(".rlm/tasks/Cache_Exchange_Rates.md")


def ticked(boxes):
    return PLAN.replace("[ ]", "[x]", boxes)


def is_draft(request):
    return request.messages[0][1] == instructions("summary")


def batch_in(request):
    """The heading of the latest batch that the request holds."""
    return re.findall(r"^## (\w+)", said(request), re.M)[-1]


def respond(request):
    return f"{'Summary of' if is_draft(request) else 'Raw work on'} {batch_in(request)}"


def said(request):
    return "\n".join(text for _, text in request.messages)


def turns(server):
    """The requests of the agent at work on a batch."""
    return [one for one in server.requests if one.tools and instructions("batch") in said(one)]
