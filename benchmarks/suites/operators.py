"""One op of each family. A backward time includes the forward work that the gradient needs."""

from contextlib import ExitStack

from benchmarks import families


def operators(run):
    title = "Operators: microseconds, and the speed-up over the faster peer"
    engines = ["onnxgrad", *run.peers("onnxruntime", "torch")]
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(run.worker(engine)) for engine in engines}
        for name in run.options.families:
            ours, *others = [x.call(families.measure, key, name) for key, x in workers.items()]
            row = {"Family": name}
            for column, mine in ours.items():
                row[column] = f"{mine['seconds'] * 1e6:.0f}"
                rivals = [results[column] for results in others if column in results]
                if not all(_agree(mine, rival) for rival in rivals):
                    row[column] = "wrong"
                    run.faults.append(f"{name}, {column}: {mine} differs from one of {rivals}")
                elif rivals:
                    row[column] += f" ({min(x['seconds'] for x in rivals) / mine['seconds']:.2f}x)"
            run.add(title, row, drawn=False)


def _agree(mine, rival):
    return all(abs(mine[x] - rival[x]) < 1e-3 * rival["norm"] for x in ("norm", "along"))
