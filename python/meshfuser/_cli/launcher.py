"""Starts a script on several ranks through mpirun."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from meshfuser._comm import cores

# Each rank starts through cores.py, which binds it on its own host. $PPID is mpirun's process there.
# mpirun kills all ranks as soon as one dies. The sleep gives the others the time to say what they were waiting for.
_RANK = """
python=$1 cores=$2; shift 2
"$python" -P -S "$cores" $PPID "$@"; status=$?
if [ $status -gt 128 ] && [ $status -lt 160 ] && [ $status -ne 130 ]; then
  echo "meshfuser: rank ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} was ended by SIG$(kill -l $status)" >&2; sleep 5
fi
exit $status
"""


def find_mpirun() -> str | None:
    """Finds mpirun. The one beside this Python comes first, since mpi4py prefers the library that came with it."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)


def launch(ranks: int, python_arguments: Sequence[str], aborts_on_exit: bool = True) -> NoReturn:
    """Replaces this process with mpirun, so that its signals and exit status are the job's own."""
    mpirun = find_mpirun()
    if mpirun is None:
        sys.exit("meshfuser: found no mpirun. Load your cluster's MPI, or run `pip install mpich`.")
    defaults = {
        # Open MPI 4 and 5 would refuse more ranks than cores, and bind all of a rank's threads to one core.
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        # A rank's own stderr is a pipe to mpirun.
        "MESHFUSER_PROGRESS": str(int(sys.stderr.isatty())),
    }
    # mpi4py's runner ends the whole job when one rank raises or exits with an error.
    runner = ["-m", "mpi4py"] if aborts_on_exit else []
    arguments = [sys.executable, cores.__file__, str(ranks), *runner, *python_arguments]
    os.execve(mpirun, [mpirun, "-n", str(ranks), "/bin/sh", "-c", _RANK, "sh", *arguments], defaults | dict(os.environ))
