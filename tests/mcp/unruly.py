"""A stdio server without the SDK, which starts at once and has the faults named in its arguments.

It has a child, and notes both process ids in the file $NOTES. The variable $PAGES can give it
another list of tools, as a JSON object from each cursor to its answer.
"""

import json
import os
import signal
import subprocess
import sys
import time

faults = sys.argv[1:]
if "stubborn" in faults:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The child inherits this.
child = subprocess.Popen(["sleep", "60"], process_group=0 if "apart" in faults else None)
with open(os.environ["NOTES"], "a") as notes:
    print(f"pid {os.getpid()}\npid {child.pid}", file=notes)
if os.path.exists(os.environ["NOTES"] + ".broken"):
    sys.exit("no licence")
if "mute" in faults:
    time.sleep(60)
print("A banner where only messages belong", flush=True)

for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params", {})
    match request["method"], params.get("name"):
        case "server/discover", _ if "fragile" in faults:
            sys.exit("unknown method")
        case "server/discover", _ if "stunned" in faults:  # As the Python SDK 1.2 to 1.9 is.
            with open(os.environ["NOTES"], "a") as notes:
                print("stunned once", file=notes)
            sys.stdin.readline()
            sys.exit("unknown method")
        case "initialize", _:
            about = {"name": "unruly", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": about}
            answer = {"result": {**result, "instructions": os.environ.get("INSTRUCTIONS")}}
        case "notifications/cancelled", _:
            with open(os.environ["NOTES"], "a") as notes:
                print("cancelled", params["requestId"], file=notes)
        case "tools/list", _ if "PAGES" in os.environ:
            answer = json.loads(os.environ["PAGES"])[params.get("cursor", "first")]
        case "tools/list", _:
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("say", "where")]
            answer = {"result": {"tools": tools, "nextCursor": "1" if "circle" in faults else None}}
        case "tools/call", "say" if "raw" in params["arguments"]:
            print(params["arguments"]["raw"].replace("ID", str(request["id"])), flush=True)
            if params["arguments"].get("exit"):
                sys.exit()
            continue
        case "tools/call", "say":
            answer = params["arguments"]
        case "tools/call", "where":
            text = json.dumps({"cwd": os.getcwd(), **os.environ})
            answer = {"result": {"content": [{"type": "text", "text": text}]}}
        case _:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)

if "stubborn" in faults:
    time.sleep(60)
