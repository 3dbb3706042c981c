"""The far end of benchmarks.harness.start_worker. It runs on every Python that a peer needs."""

import json
import os
import sys


def serve(*functions):
    """Answer one JSON call a line, on the descriptor that the harness names."""
    by_name = {function.__name__: function for function in functions}
    with os.fdopen(int(os.environ["REPLY_FD"]), "w") as replies:
        print(json.dumps("ready"), file=replies, flush=True)
        for line in sys.stdin:
            name, arguments = json.loads(line)
            print(json.dumps(by_name[name](**arguments)), file=replies, flush=True)
