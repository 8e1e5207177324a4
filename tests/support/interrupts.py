"""Stopping a call at one of its lines, as Ctrl-C can."""

import itertools
import sys

_FINALIZERS = ("close", "_abandon")  # Python reports and drops what these raise.


def interrupted(call, line, files, counts_again):
    """Run `call` until the `line`-th line that it reaches in `files`, which are ends of paths.

    Return the exception, which keeps its frames alive, or None if the call ended first. A line counts at its
    first visit, and at later ones if `counts_again(frame)`.
    """
    lines, visited = itertools.count(), set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files) or frame.f_code.co_name in _FINALIZERS:
            return None
        place = frame.f_code, frame.f_lasti
        if event == "line" and (place not in visited or counts_again(frame)):
            visited.add(place)
            if next(lines) == line:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(previous)
