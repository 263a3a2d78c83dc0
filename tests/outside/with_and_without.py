"""Run other projects' checks with and without the package, and list every difference.

python tests/outside/with_and_without.py [cpython] [modules]
"""

import json
import re
import subprocess
import sys
import tempfile
import unittest
import warnings

import torch._dynamo

# These open sockets.
NETWORKED = re.compile(r"Socket|Datagram|SysLog|SMTP|HTTP|listen")


def cpython():
    """The outcome of each of CPython's own tests of `logging` and `warnings`."""

    def flatten(suite):
        for item in suite:
            yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]

    suite = unittest.defaultTestLoader.loadTestsFromNames(
        ["test.test_logging", "test.test_warnings"]
    )
    tests = [test for test in flatten(suite) if not NETWORKED.search(test.id())]
    outcomes = {test.id(): "passed" for test in tests}
    result = unittest.TestResult()
    unittest.TestSuite(tests).run(result)
    for outcome in ("failures", "errors", "skipped"):
        outcomes |= {test.id(): outcome for test, _ in getattr(result, outcome)}
    return outcomes


def modules():
    """The graphs of the first sample of each module that PyTorch's own tests know."""
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")
    outcomes = {}
    for info in module_db:
        torch._dynamo.reset()
        torch.manual_seed(0)
        sample = info.module_inputs_func(info, "cpu", torch.float32, False, False)[0]
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs)
        try:
            outcomes[info.name] = graphs_of(module, given.args, given.kwargs)
        except Exception as error:
            outcomes[info.name] = f"raised {type(error).__name__}"
    return outcomes


def graphs_of(module, args, kwargs):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compile(lambda: module(*args, **kwargs), backend=backend)()
    return graphs


CHECKS = {"cpython": cpython, "modules": modules}


def in_new_process(check, side):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--one", check, side, f"{folder}/outcomes.json"]
        subprocess.run(command, cwd=folder, check=True)
        with open(f"{folder}/outcomes.json") as file:
            return json.load(file)


def main(arguments):
    if arguments[:1] == ["--one"]:
        _, check, side, path = arguments
        if side == "with":
            import compile_safe_log  # noqa: F401
        with open(path, "w") as file:
            json.dump(CHECKS[check](), file)
        return 0
    status = 0
    for check in arguments or CHECKS:
        ours, stock = (in_new_process(check, side) for side in ("with", "without"))
        different = [name for name in ours | stock if ours.get(name) != stock.get(name)]
        kinds = [
            kind if isinstance(kind, str) else f"{len(kind)} graphs" for kind in stock.values()
        ]
        tally = ", ".join(f"{kind}: {kinds.count(kind)}" for kind in sorted(set(kinds)))
        print(f"{check}: {len(different)} of {len(stock)} differ. Without the package: {tally}")
        for name in different:
            print(f"  {name}\n    with: {ours.get(name)}\n    without: {stock.get(name)}")
        status |= bool(different)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
