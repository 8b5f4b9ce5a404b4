"""Makes pickles name the module `linstack`, so that the files inside it may move."""

import linecache
import sys
from typing import Any


def publish(module_name: str, *things: Any) -> None:
    """Give these classes and functions the public module as their `__module__`.

    `inspect` looks for a class in the file of that module. So the source of each class is added to
    the lines that Python holds for the file, where `inspect.getsource` and IPython find it.
    """
    path = str(sys.modules[module_name].__file__)
    lines = list(linecache.getlines(path))
    starts: dict[str, int] = {}
    for thing in things:
        home, first_line = thing.__module__, vars(thing).get("__firstlineno__")
        thing.__module__ = module_name
        if isinstance(thing, type) and home not in starts:
            starts[home] = len(lines)
            lines += linecache.getlines(str(sys.modules[home].__file__))
        if first_line is not None:  # Python 3.13 and later go by this number
            thing.__firstlineno__ = starts[home] + first_line
    if lines:
        # An entry without a modification time is never read again from the disk.
        linecache.cache[path] = sum(map(len, lines)), None, lines, path
