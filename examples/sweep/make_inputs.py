"""Write inputs for ising.py at twelve temperatures around the phase transition: python3 make_inputs.py FOLDER"""

import json
import sys
from pathlib import Path

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for step in range(12):
    temperature = round(1.6 + 0.12 * step, 2)
    settings = {"temperature": temperature, "size": 32, "sweeps": 2000, "seed": step}
    (folder / f"T{temperature:.2f}.json").write_text(json.dumps(settings) + "\n")
