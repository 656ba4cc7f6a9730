"""A stage's child with no card. Its argument says what each unit does, and under which settings."""

import json
import os
import signal
import subprocess
import sys
import time

ORPHAN = "import time\ndef deep_down(): time.sleep(600)\ndeep_down()"


def act(name, script):
    deed, cure = script.get(name, ["pass", None])
    if cure and all(os.environ.get(variable) for variable in cure):
        return {}
    print(f"{name} is about to {deed}")
    if deed == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if deed == "orphan":
        orphan = subprocess.Popen([sys.executable, "-S", "-c", ORPHAN], start_new_session=True)
        print(f"orphan {orphan.pid}")
    if deed in ("hang", "orphan"):
        time.sleep(600)
    if deed == "leak":
        print(dict(os.environ), script["secret"])
    if deed == "quit":
        sys.exit(0)
    return {"problem": "was wrong"} if deed in ("fail", "leak") else {}


units, listed, script = json.loads(sys.argv[1])
act("before", script)
if listed:
    print("FIGURES", json.dumps({"units": {"names": listed}}))
print("FIGURES", json.dumps({"cold_start": {"process": os.getpid()}}))
for unit in units:
    print("BEGUN", json.dumps(unit))
    print('FIGURES {"a line that another process wrote into}')
    print("FIGURES", json.dumps({unit: act(unit, script) | {"process": os.getpid()}}))
act("after", script)
