"""The entry point of a sandboxed process. It imports little, because each test of a script starts a process."""

import builtins
import marshal
import resource
import sys

TYPE_CHECKING = False  # importing `typing` would take as long as starting Python
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_RECURSION_LIMIT = 600_000


def main() -> None:
    """Read the request from the descriptor in `argv`, set the resource limits, and run the request's role."""
    with open(int(sys.argv.pop()), "rb") as file:  # noqa: PTH123, as it is a descriptor
        request = marshal.load(file)
    for limit, maximum in (
        (resource.RLIMIT_AS, request["memory"]),
        (resource.RLIMIT_FSIZE, request["output"]),
        (resource.RLIMIT_CPU, int(request["seconds"]) + 2),  # in case whoever keeps the time is killed
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (maximum, maximum))
    sys.path[-1:] = request["packages"]  # in place of the folder that held this package
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # they come from `site`, which is off
    if request["role"] == "script":
        _run_script(request)
    else:
        __import__(f"{__package__}.{request['role']}", fromlist=["main"]).main(request)


def run_program(request: "dict[str, Any]", name: str) -> "dict[str, Any]":
    """Run the response's code as the module `name`, and return what it defined.

    What the benchmark provides goes among the built-ins, so that `operator.add` cannot pass for the program's `add`.
    """
    if "provided" in request:
        sys.setrecursionlimit(_RECURSION_LIMIT)
        sys.set_int_max_str_digits(0)
        if "cache" in request["code"]:
            _let_cached_functions_recurse()
        if "/dev/stdin" in request["code"]:  # it leads into /proc, which is not here
            real_open = builtins.open
            vars(builtins)["open"] = lambda file, *args, **kwargs: real_open(
                0 if file == "/dev/stdin" else file, *args, **kwargs
            )
        provided = type(sys)("provided")
        sys.modules["provided"] = provided
        exec(request["provided"], vars(provided))
        vars(builtins).update({key: value for key, value in vars(provided).items() if not key.startswith("__")})
    module = sys.modules[name] = type(sys)(name)  # dataclasses and pickle look a class's module up
    exec(compile(request["code"], "<code>", "exec"), vars(module))
    return vars(module)


def _run_script(request: "dict[str, Any]") -> None:
    """Run the code as `__main__`. A traceback leaves out this module's frames."""
    try:
        run_program(request, "__main__")
    except Exception as error:
        if "provided" not in request:  # only the Python tool's errors are read
            import traceback

            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def _let_cached_functions_recurse() -> None:
    """Replace the large caches of `functools` with ones written in Python.

    Python 3.12 stops a recursion through `functools.cache` at a depth of a few hundred, whatever the limit is.
    """
    import functools

    in_c = functools._lru_cache_wrapper

    def wrap(function: "Callable[..., Any]", maxsize: int | None, typed: bool, info: "Any") -> "Any":
        if typed or (maxsize is not None and maxsize <= 128):
            return in_c(function, maxsize, typed, info)  # type: ignore[call-arg]
        results: dict[Any, Any] = {}
        hits, missing = 0, object()

        def cached(*args: "Any", **kwargs: "Any") -> "Any":
            nonlocal hits
            key = (*args, missing, *kwargs.items()) if kwargs else args
            if (result := results.get(key, missing)) is missing:
                result = results[key] = function(*args, **kwargs)
            else:
                hits += 1
            return result

        vars(cached).update(
            cache_clear=results.clear, cache_info=lambda: info(hits, len(results), maxsize, len(results))
        )
        return cached

    vars(functools)["_lru_cache_wrapper"] = wrap
