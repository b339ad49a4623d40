"""`python -m tools.peak_memory MODULE ARGUMENTS...` runs the module and prints its peak memory in MB.

A process's peak starts at its parent's, so a benchmark that has large imports starts it through this small process.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
