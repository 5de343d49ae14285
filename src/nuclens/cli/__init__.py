"""The command line. Each command parses its arguments, calls one public function and prints its result."""

import errno
import gc
import logging
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

# These modules register the commands.
from nuclens.cli import benchmarking, corrections, gene_position, quality, runs, training  # noqa: F401
from nuclens.cli.app import app
from nuclens.cli.terminal import TerminalLogHandler, print_error
from nuclens.core.errors import NuclensError, UsageError, format_error

_EXIT_FAILURE = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130
_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some of your disk quota",
    errno.EACCES: "Close the file in other programs or make it writable",
    errno.EROFS: "Copy the directory to a writable disk",
}


def run_process() -> None:
    """Run the command in `sys.argv`, and exit with its status. This is the `nuclens` executable."""
    # The libraries create many long-lived objects on import, which the garbage collector would rescan.
    gc.set_threshold(100_000)
    exit_status = main()
    gc.freeze()
    sys.exit(exit_status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 on success, 1 if an input failed, 2 on a usage error."""
    logger = logging.getLogger("nuclens")
    handler = TerminalLogHandler()
    logger.addHandler(handler)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # The readers re-raise tifffile's errors.
    try:
        return int(
            app(sys.argv[1:] if arguments is None else arguments, exit_on_error=False, print_error=False) or 0
        )
    except CycloptsError as error:
        error.verbose = False
        print_error(f"{error} See --help.")
        return _EXIT_USAGE
    except NuclensError as error:
        print_error(str(error))
        return _EXIT_USAGE if isinstance(error, UsageError) else _EXIT_FAILURE
    except BrokenPipeError:  # The reader of the output, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_FAILURE
    except OSError as error:
        remedy = _REMEDIES.get(error.errno, "Correct that")
        print_error(
            f"{error.filename or 'Writing failed'}: {format_error(error)}. "
            f"{remedy}, and run the command again."
        )
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        print_error("Stopped. In a run directory, the same command resumes from the finished work.")
        return _EXIT_INTERRUPTED
    finally:
        logger.removeHandler(handler)
