"""The command line: a thin shell over the Python interface."""

import signal
import sys
import traceback

from blockc.errors import BlockcError, MachineError, is_lack_of_memory, not_installed

# Python's own status for a crash is 1, which here means that a check failed.
_INTERNAL_FAULT = 70


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so staging is removed
    try:
        from blockc.cli.app import app  # inside the `try`, since a slim install may lack typer or rich

        app(prog_name="blockc")
    except BlockcError as error:
        print(error.render("error: "), file=sys.stderr)
        sys.exit(error.exit_status)
    except ModuleNotFoundError as error:
        print(not_installed(error).render("error: "), file=sys.stderr)
        sys.exit(MachineError.exit_status)
    except Exception as error:
        if is_lack_of_memory(error):
            print("error: this machine ran out of memory", file=sys.stderr)
            sys.exit(MachineError.exit_status)
        traceback.print_exc()
        print("error: this is a fault in blockc; please report it with the lines above", file=sys.stderr)
        sys.exit(_INTERNAL_FAULT)
