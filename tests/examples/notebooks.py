"""Runs the notebooks. `python -m tests.examples.notebooks [PATH ...]` rewrites their outputs."""

import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(path, folder):
    """The notebook at `path` with new outputs, from a kernel of this Python started in `folder`."""
    # Imported here, since the quick tests run without the `notebooks` extra.
    import nbformat
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    environment.pop("MPLBACKEND", None)  # any other than the kernel's would show no plots
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(
            # With no folders to search, "python3" is this interpreter, not a kernel of the user's.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=f"{sockets}/kernel.json",
            transport="ipc",
        )
        client = NotebookClient(
            notebook, km=kernel, timeout=600, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    notebook.metadata.language_info = {"name": "python"}  # without this machine's version
    return notebook


def refresh(path):
    import nbformat

    with tempfile.TemporaryDirectory() as folder:
        nbformat.write(execute(path, folder), path)


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        refresh(path)
        print("Refreshed", Path(path).name)
