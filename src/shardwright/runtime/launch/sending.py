"""Gets a function to its ranks: pickled by value, or failing that, by running its script again, as torchrun does."""

import importlib
import io
import pickle
import runpy
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardwright.errors import ShardwrightError, brief

Work = tuple[Callable[..., Any], tuple[Any, ...]]
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_launched = False
_replaying = False


class _Reached(BaseException):
    """Leaves the script at its call of `launch`, with the work."""


def _dumps(value: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, one: Any) -> Any:
            # cloudpickle knows only plain modules, and torch's configs are of a subclass.
            if isinstance(one, ModuleType) and type(one) is not ModuleType and one.__name__ in sys.modules:
                return importlib.import_module, (one.__name__,)
            if type(one) in _LOCKS:  # under torchrun, too, each rank would have its own
                return _LOCKS[type(one)], ()
            return super().reducer_override(one)

    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def serialize(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Pickles a function and its arguments for the ranks, or failing that, names the script that defines them."""
    global _launched
    is_first, _launched = not _launched, True
    try:
        return _dumps((fn, args))
    except Exception as error:  # an object's own code can raise anything
        main = sys.modules["__main__"]
        script, spec = getattr(main, "__file__", ""), getattr(main, "__spec__", None)
        # A rank can run the script as far as its first launch. It could not skip one.
        if is_first and script.endswith(".py") and getattr(fn, "__module__", None) == "__main__":
            return pickle.dumps((script, spec and spec.name))
        raise ShardwrightError(
            f"the function or its arguments cannot be sent to the ranks ({brief(error)}); "
            "create that object inside the function"
        ) from None


def deserialize(work: bytes) -> Work:
    """Returns the function and its arguments in a rank, and runs their script again if they were not pickled."""
    global _replaying
    first, second = pickle.loads(work)
    if callable(first):
        return first, second
    _replaying = True
    try:
        if second:
            runpy.run_module(second, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(first, run_name="__main__")
    except _Reached as reached:
        sys.modules["__main__"] = reached.args[1]
        return reached.args[0]
    finally:
        _replaying = False
    raise ShardwrightError(f"a rank ran {first} again, and did not come to sw.launch; call it whatever the rank")


def hand_over(fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Stops a script that a rank is running again at its `launch`, with that call's work. Otherwise it does nothing."""
    if _replaying:
        raise _Reached((fn, args), sys.modules["__main__"])


def serialize_result(outcome: Any) -> bytes:
    """Pickles a rank's outcome for the launcher."""
    try:
        return _dumps(outcome)
    except Exception as error:
        raise ShardwrightError(
            f"the function's result cannot be sent back from rank 0 ({brief(error)}); return plain data"
        ) from None
