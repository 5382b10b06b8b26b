"""The process in which Starlark runs: a request on stdin, the calls on stdout. It imports nothing of kidglove's."""

import functools
import json
import re
import resource
import sys

_MAX_CALLS = 10_000
_MAX_ANSWER = 4 << 20
# The interpreter's own words quote values, which may be secrets. Each is replaced by what it means.
_CAUSES = {
    "Parse error": "not valid Starlark: check its quotes, commas, brackets and indentation",
    "Variable": "a name is not defined: the functions are prefix_rule, network_rule and host_executable",
    "No imports": "load() is not available: put the rules in one file",
    "OverflowError": f"it declares more than {_MAX_CALLS:,} rules",
}


def main() -> None:
    request = json.load(sys.stdin)
    for kind, most in ((resource.RLIMIT_CPU, request["seconds"]), (resource.RLIMIT_AS, request["bytes"])):
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path.append(request["library"])
    answer = json.dumps(_evaluate(request["source"], request["functions"]))
    print(answer if len(answer) <= _MAX_ANSWER else json.dumps({"error": "its rules are larger than 4 MiB in all"}))


def _evaluate(source: str, functions: list[str]) -> dict[str, object]:
    try:
        import starlark

        dialect, module = starlark.Dialect.extended(), starlark.Module()
    except (ImportError, AttributeError):
        return {
            "error": 'this starlark is not a working starlark-pyo3: run `pip install ".[codex]"` in a clone of kidglove'
        }
    calls: list[object] = []

    def record(function: str, /, *values: object, **named: object) -> None:
        if len(calls) == _MAX_CALLS:
            raise OverflowError
        calls.append((function, values, named))

    dialect.enable_f_strings = True
    for function in functions:
        module.add_callable(function, functools.partial(record, function))
    try:
        starlark.eval(module, starlark.parse("rules", source, dialect), starlark.Globals.standard())
    except starlark.StarlarkError as problem:
        line = re.search(r"--> rules:(\d{1,7}):", str(problem))
        causes = (cause for start, cause in _CAUSES.items() if f"error: {start}" in str(problem))
        cause = next(causes, "Starlark fails here: `codex execpolicy check` says why")
        return {"error": f"line {line[1]}: {cause}" if line else cause}
    return {"calls": calls}


if __name__ == "__main__":
    main()
