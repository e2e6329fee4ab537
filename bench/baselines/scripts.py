"""The commands of lpem as short scripts, each importing only what it needs.

python -m baselines.scripts arx FILE | wh FILE START | simulate FILE CHAIN OUT

START and CHAIN are chains, as `baselines.mean` defines them, in JSON.
"""

import json
import sys

import pandas as pd

if __name__ == "__main__":
    job, path, *rest = sys.argv[1:]
    table = pd.read_csv(path)
    u, y = table["u"].to_numpy(), table["y"].to_numpy()
    if job == "arx":
        import numpy as np

        rows = np.array([-y[1:-1], -y[:-2], u[1:-1], u[:-2], np.ones(len(u) - 2)])
        theta = np.linalg.solve(rows @ rows.T, rows @ y[2:])
        var = np.var(y[2:] - theta @ rows) * np.diag(np.linalg.inv(rows @ rows.T))
        print(json.dumps({"poles": theta[:2].tolist(), "stderr": np.sqrt(var).tolist()}))
    else:
        from baselines.mean import MeanFit, Tabulated, sigmoid

        held = [("c", 0), ("c", 1)]
        problem = MeanFit(json.loads(rest[0]), u, y, Tabulated(sigmoid), held=held)
        if job == "wh":
            stderr = list(problem.stderr(problem.fit().x).values())
            print(json.dumps({"poles": problem.chain["a1"].tolist(), "stderr": stderr}))
        else:
            table[["u"]].assign(mean=problem.mean(problem.start)).to_csv(rest[1], index=False)
